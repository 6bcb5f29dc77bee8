"""lhotse's cuts, LibriHeavy's among them: JSON lines, mostly compressed."""

import os
from collections.abc import Iterator

from wdsproc.corpus.gathering import Locator, gathered
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row
from wdsproc.corpus.splits import split_of_manifest
from wdsproc.corpus.tables import first_object, json_records
from wdsproc.corpus.utterances import Utterance, from_lhotse, is_cut


def files(origin: Origin) -> list[str]:
    paths = origin.named(r".*\.jsonl(\.gz)?", "jsonl", "gz")
    return [path for path in paths if is_cut(first_object(os.path.join(origin.folder, path)))]


def rows(origin: Origin) -> Iterator[Row]:
    manifests = origin.by_split(files(origin), split_of_manifest)
    return gathered(origin, (each for split, path in manifests for each in _utterances(origin, path, split)))


def _utterances(origin: Origin, name: str, split: str) -> Iterator[Utterance]:
    path = os.path.join(origin.folder, name)
    locate = Locator(origin, path)
    for record in json_records(origin.lines(path)):
        found = (
            [Utterance(str(record.line), "", fault=record.fault)]
            if record.fault
            else from_lhotse(record.values)
        )
        for each in found:
            each.place, each.split = f"{name}, line {record.line}", split
            yield locate(each)
