"""GigaSpeech's raw release: long recordings, and one JSON document that lists their segments."""

import os
import re
from collections.abc import Iterator
from typing import Any

from wdsproc.core.errors import DataError
from wdsproc.corpus.gathering import Locator, gathered
from wdsproc.corpus.json_lists import json_items
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row, read_file
from wdsproc.corpus.utterances import Utterance, seconds_of

_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_NOT_SPEECH = re.compile(r"<(SIL|MUSIC|NOISE|OTHER)>")


def files(origin: Origin) -> list[str]:
    paths = origin.named(r".*gigaspeech.*" if origin.files.whole_folder else ".*", "json")
    return [
        p
        for p in paths
        if re.search(rb'"audios"\s*:\s*\[', read_file(os.path.join(origin.folder, p), 0, 4096))
    ]


def rows(origin: Origin) -> Iterator[Row]:
    folders = origin.chosen_splits(("train", "dev", "test"))
    return gathered(origin, (each for name in files(origin) for each in _utterances(origin, name, folders)))


def _utterances(origin: Origin, name: str, folders: dict[str, str]) -> Iterator[Utterance]:
    origin.files.use(path := os.path.join(origin.folder, name))
    locate = Locator(origin, path)
    for number, audio in enumerate(json_items(path, key="audios", encoding=origin.encoding), 1):
        place = f"{name}, recording {number}"
        if not isinstance(audio, dict) or not audio.get("segments"):
            origin.leave_out(place, "having no segment", "recording")
            continue
        whole = locate(Utterance("", str(audio.get("path"))))
        origin.files.use(whole.audio)
        for segment in audio["segments"]:
            each = _segment(segment, audio, whole, place)
            if not each.fault and not each.metadata["text"]:
                origin.leave_out(each.name, "being marked as no speech", "segment")
            elif each.split in folders:
                yield each


def _segment(segment: Any, audio: dict[str, Any], whole: Utterance, place: str) -> Utterance:
    segment = segment if isinstance(segment, dict) else {}
    subsets, tagged = segment.get("subsets") or audio.get("subsets") or [], str(segment.get("text_tn") or "")
    text = re.sub(rf"\s*<({'|'.join(_MARKS)})>", lambda tag: _MARKS[tag[1]], _NOT_SPEECH.sub("", tagged))
    about = {
        "text": " ".join(text.split()),
        "text_tn": tagged,
        "subsets": subsets,
        "recording": audio.get("aid"),
    }
    about |= {name: audio[name] for name in ("source", "category", "title", "url") if name in audio}
    if segment.get("speaker") not in (None, "N/A"):
        about["speaker"] = segment["speaker"]
    split = "test" if "{TEST}" in subsets else "dev" if "{DEV}" in subsets else "train"
    each = Utterance(str(segment.get("sid")), whole.audio, about, fault=whole.fault, place=place, split=split)
    try:
        each.start, each.end = (seconds_of(segment.get(name), name) for name in ("begin_time", "end_time"))
    except DataError as error:
        each.fault = error.detail
    return each
