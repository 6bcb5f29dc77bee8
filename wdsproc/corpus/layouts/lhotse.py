"""lhotse's manifests, LibriHeavy's among them: JSON lines, mostly compressed."""

import os
from collections.abc import Iterator

from wdsproc.corpus.locating import Locator
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.rows import from_lhotse, is_cut
from wdsproc.corpus.splits import split_of_file
from wdsproc.corpus.tables import Record, first_object, json_records
from wdsproc.corpus.utterances import Utterance
from wdsproc.storage.disk_map import DiskMap


def files(origin: CorpusSource) -> list[str]:
    """Cuts, or else the supervisions that `lhotse prepare` writes beside their recordings."""
    paths = origin.named(r".*\.jsonl(\.gz)?", "jsonl", "gz")
    cuts = [path for path in paths if is_cut(first_object(os.path.join(origin.folder, path)))]
    return cuts or [path for path in paths if _recordings_of(os.path.join(origin.folder, path))]


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    for split, name in origin.by_split(files(origin), split_of_file):
        path = os.path.join(origin.folder, name)
        locate = Locator(origin, path)
        for record in _cuts(origin, path):
            found = (
                [Utterance(str(record.line), "", fault=record.fault)]
                if record.fault
                else from_lhotse(record.values)
            )
            for each in found:
                each.place = f"{name}, line {record.line}"
                each.split = split
                yield locate(each)


def _recordings_of(path: str) -> str | None:
    """Return the file of recordings that goes with a file of supervisions."""
    folder, name = os.path.split(path)
    recordings = os.path.join(folder, name.replace("supervisions", "recordings"))
    is_pair = "supervisions" in name and os.path.isfile(recordings) and "recording_id" in first_object(path)
    return recordings if is_pair else None


def _cuts(origin: CorpusSource, path: str) -> Iterator[Record]:
    """Read the cuts, or make one of each supervision."""
    recordings_path = _recordings_of(path)
    if recordings_path is None:
        yield from json_records(origin.lines(path))
        return
    recordings = DiskMap()
    for record in json_records(origin.lines(recordings_path)):
        recordings.add(str(record.values.get("id")), record.values)
    for record in json_records(origin.lines(path)):
        supervision = record.values
        found = recordings.get(str(supervision.get("recording_id")))
        if record.fault or len(found) != 1:
            fault = f"{os.path.basename(recordings_path)} has {len(found)} recordings of its recording_id"
            yield Record(record.line, {}, record.fault or fault)
            continue
        cut = {name: supervision.get(name) for name in ("id", "start", "duration", "channel")}
        yield Record(record.line, cut | {"recording": found[0], "supervisions": [supervision | {"start": 0}]})
