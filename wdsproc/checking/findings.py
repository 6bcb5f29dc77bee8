"""What `check` has found in one shard, with the faults that show only when its samples are compared."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from wdsproc.checking.inspection import Shape, common_fields, missing_audio
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.events import Sample

_WARNINGS_OF_A_KIND = 20


def dotted_fields(shape: Shape, usual: Shape) -> list[str]:
    """Those that look like the end of a file's name, such as `5.flac` of `take_1.5.flac`."""
    return sorted(
        field for field in shape if fields.stem(field) and (field[0].isdigit() or field not in usual)
    )


class Findings:
    """One attempt's problems. Every error is listed; of each warning, the first few and a count."""

    def __init__(self, problems: list[Problem], decode: bool) -> None:
        self.problems, self.decode = list(problems), decode
        self.samples = 0
        self.codes: Counter[str] = Counter()
        self.places: dict[Shape, list[tuple[str, int]]] = defaultdict(list)

    def add(self, problem: Problem) -> None:
        self.codes[problem.code] += 1
        if problem.severity == "error" or self.codes[problem.code] <= _WARNINGS_OF_A_KIND:
            self.problems.append(problem)

    def add_sample(self, sample: Sample) -> None:
        self.samples += 1
        self.places[frozenset(sample.members)].append((sample.key, sample.offset))

    def finish(self, known: Mapping[str, Any]) -> list[Problem]:
        if not self.codes["scattered_sample"]:  # where every half would be faulted for the other
            self._compare_samples()
        if known.get("written") == 0 and not self.codes["hash_mismatch"]:
            self.problems = [problem for problem in self.problems if problem.code != "zeros_only"]
        if known.get("count", self.samples) != self.samples:
            detail = f"it holds {self.samples} samples; sizes.json says {known['count']}"
            self.add(Problem("count_mismatch", detail))
        for code in ("bad_sizes_file", "records_unread"):
            if code in known:
                self.add(Problem(code, known[code]))
        listed = Counter(problem.code for problem in self.problems)
        more = {code: n - listed[code] for code, n in self.codes.items() if n > listed[code] > 0}
        return self.problems + [Problem(code, f"and {n} more of this kind") for code, n in more.items()]

    def _compare_samples(self) -> None:
        shapes = {shape: len(places) for shape, places in self.places.items()}
        usual = common_fields(shapes)
        lacking = missing_audio(shapes) if self.decode else {}
        for shape, places in self.places.items():
            if shape in lacking:
                code, detail = "missing_audio", lacking[shape]
            elif dotted := dotted_fields(shape, usual):
                code, detail = "dots_in_name", f"a key ends at the first dot, so {dotted} are fields"
            elif shape != usual:
                lacks = [f"it lacks {sorted(usual - shape)}, which most samples have"] * bool(usual - shape)
                more = [f"it has {sorted(shape - usual)}, which half the samples or more lack"] * bool(
                    shape - usual
                )
                code, detail = "fields_vary", "; ".join(lacks + more)
            else:
                continue
            for key, offset in places:
                self.add(Problem(code, detail, key, offset))
