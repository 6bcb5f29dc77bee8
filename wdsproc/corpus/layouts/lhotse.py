"""lhotse's manifests, including LibriHeavy's. They are JSON lines, and mostly compressed."""

import os
from collections.abc import Iterator

from wdsproc.corpus.locating import Locator
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import split_of_file
from wdsproc.corpus.tables.json_lines import parse_json_lines, read_first_object
from wdsproc.corpus.tables.manifests import is_lhotse_cut, parse_lhotse_cut
from wdsproc.corpus.tables.records import Record
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap


def files(corpus: CorpusSource) -> list[str]:
    """List the files of cuts, or else the supervisions that `lhotse prepare` writes beside its recordings."""
    paths = corpus.files_named(r".*\.jsonl(\.gz)?", "jsonl", "gz")
    cut_paths = []
    for path in paths:
        if is_lhotse_cut(read_first_object(os.path.join(corpus.folder, path))):
            cut_paths.append(path)
    if cut_paths:
        return cut_paths
    return [path for path in paths if _find_recordings_file(os.path.join(corpus.folder, path))]


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    for split, path in corpus.assign_splits(files(corpus), split_of=split_of_file):
        full_path = os.path.join(corpus.folder, path)
        locator = Locator(corpus, full_path)
        for record in _read_cuts(corpus, full_path):
            if record.fault:
                cut_utterances = [Utterance(name=str(record.line), audio="", fault=record.fault)]
            else:
                cut_utterances = parse_lhotse_cut(record.values)
            for utterance in cut_utterances:
                utterance.place = f"{path}, line {record.line}"
                utterance.split = split
                yield locator.locate(utterance)


def _find_recordings_file(path: str) -> str | None:
    """Return the file of recordings that goes with a file of supervisions, or None for any other file."""
    folder, name = os.path.split(path)
    if "supervisions" not in name:
        return None
    recordings_path = os.path.join(folder, name.replace("supervisions", "recordings"))
    if os.path.isfile(recordings_path) and "recording_id" in read_first_object(path):
        return recordings_path
    return None


def _read_cuts(corpus: CorpusSource, path: str) -> Iterator[Record]:
    """Yield the cuts in a file of cuts, or make one cut of each line in a file of supervisions."""
    recordings_path = _find_recordings_file(path)
    if recordings_path is None:
        yield from parse_json_lines(corpus.read_lines(path))
        return
    recordings_by_id = DiskMap()
    for record in parse_json_lines(corpus.read_lines(recordings_path)):
        recordings_by_id.add(str(record.values.get("id")), record.values)
    for record in parse_json_lines(corpus.read_lines(path)):
        if record.fault:
            yield record
            continue
        supervision = record.values
        recordings = recordings_by_id.get(str(supervision.get("recording_id")))
        if len(recordings) != 1:
            name = os.path.basename(recordings_path)
            yield Record(
                record.line, {}, fault=f"{name} has {len(recordings)} recordings of its recording_id"
            )
            continue
        cut = {key: supervision.get(key) for key in ("id", "start", "duration", "channel")}
        cut["recording"] = recordings[0]
        cut["supervisions"] = [supervision | {"start": 0}]  # Inside a cut, times count from the cut's start.
        yield Record(record.line, cut)
