"""What `check` has found in one shard, with the faults that show only when its samples are compared."""

from collections import Counter, defaultdict

from wdsproc.checking.expectations import Expectation
from wdsproc.checking.inspection import FieldSet, find_common_fields, find_missing_audio
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.events import Sample

_MAX_WARNINGS_OF_A_KIND = 20


class Findings:
    """The problems of one attempt at a shard. Every error is listed, but of each warning only the first few.

    `earlier_problems` are the failures of earlier attempts. `decode` tells whether the members are read.
    """

    def __init__(self, earlier_problems: list[Problem], decode: bool) -> None:
        self.samples = 0
        self._decode = decode
        self._problems = list(earlier_problems)
        self._counts: Counter[str] = Counter()  # by code, also of the warnings that are not listed
        # By set of fields, the key and the offset of each sample that has just these.
        self._samples_by_fields: dict[FieldSet, list[tuple[str, int]]] = defaultdict(list)

    def add_problem(self, problem: Problem) -> None:
        self._counts[problem.code] += 1
        if problem.severity == "error" or self._counts[problem.code] <= _MAX_WARNINGS_OF_A_KIND:
            self._problems.append(problem)

    def add_sample(self, sample: Sample) -> None:
        self.samples += 1
        self._samples_by_fields[frozenset(sample.members)].append((sample.key, sample.offset))

    def finish(self, expectation: Expectation) -> list[Problem]:
        """Compare the samples with each other and with the expectation, and return all problems."""
        # In a scattered shard, each half of a sample would be faulted for lacking the other half.
        if not self._counts["scattered_sample"]:
            self._compare_samples()
        # A tar without samples is all zeros, and is intact if its receipt says so.
        if expectation.written_samples == 0 and not self._counts["hash_mismatch"]:
            self._problems = [problem for problem in self._problems if problem.code != "zeros_only"]
        if expectation.listed_samples not in (None, self.samples):
            detail = f"it holds {self.samples} samples; sizes.json says {expectation.listed_samples}"
            self.add_problem(Problem("count_mismatch", detail))
        for problem in expectation.problems:
            self.add_problem(problem)
        return self._problems + self._count_unlisted()

    def _count_unlisted(self) -> list[Problem]:
        """Return one problem for each kind of warning that is listed only in part, which counts the rest."""
        listed = Counter(problem.code for problem in self._problems)
        counts = []
        for code, total in self._counts.items():
            if 0 < listed[code] < total:
                counts.append(Problem(code, f"and {total - listed[code]} more of this kind"))
        return counts

    def _compare_samples(self) -> None:
        """Add a problem for each sample whose fields are not those that the shard's samples usually have."""
        sample_counts = {field_set: len(samples) for field_set, samples in self._samples_by_fields.items()}
        usual_fields = find_common_fields(sample_counts)
        missing_audio = find_missing_audio(sample_counts) if self._decode else {}
        for field_set, samples in self._samples_by_fields.items():
            dotted_fields = _find_dotted_fields(field_set, usual_fields)
            if field_set in missing_audio:
                code = "missing_audio"
                detail = missing_audio[field_set]
            elif dotted_fields:
                code = "dots_in_name"
                detail = f"a key ends at the first dot, so {dotted_fields} are fields"
            elif field_set != usual_fields:
                code = "fields_vary"
                detail = _describe_difference(field_set, usual_fields)
            else:
                continue
            for key, offset in samples:
                self.add_problem(Problem(code, detail, key, offset))


def _find_dotted_fields(field_set: FieldSet, usual_fields: FieldSet) -> list[str]:
    """List the fields that look like the end of a file's name, such as `5.flac` of `take_1.5.flac`."""
    dotted_fields = []
    for field in field_set:
        if fields.stem(field) and (field[0].isdigit() or field not in usual_fields):
            dotted_fields.append(field)
    return sorted(dotted_fields)


def _describe_difference(field_set: FieldSet, usual_fields: FieldSet) -> str:
    """Say which usual fields a sample lacks, and which unusual ones it has."""
    lacking = usual_fields - field_set
    extra = field_set - usual_fields
    clauses = []
    if lacking:
        clauses.append(f"it lacks {sorted(lacking)}, which most samples have")
    if extra:
        clauses.append(f"it has {sorted(extra)}, which half the samples or more lack")
    return "; ".join(clauses)
