"""GigaSpeech's raw release: long recordings, and one JSON document that lists their segments."""

import os
import re
from collections.abc import Iterator
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.content import read_file
from wdsproc.corpus.json_lists import json_items
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.rows import seconds_of
from wdsproc.corpus.utterances import Utterance

_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_SIZES = ("XS", "S", "M", "L", "XL")  # each holds those before it
_NOT_SPEECH = re.compile(r"<(SIL|MUSIC|NOISE|OTHER)>")


def files(origin: CorpusSource) -> list[str]:
    paths = origin.named(r".*gigaspeech.*" if origin.files.whole_folder else ".*", "json")
    return [
        p
        for p in paths
        if re.search(rb'"audios"\s*:\s*\[', read_file(os.path.join(origin.folder, p), 0, 4096))
    ]


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    folders = origin.chosen_splits(("train", "dev", "test"))
    for name in files(origin):
        path = os.path.join(origin.folder, name)
        origin.files.use(path)
        locate = Locator(origin, path)
        subsets = _subsets_to_read(origin, path, locate)
        for number, audio in enumerate(json_items(path, key="audios", encoding=origin.encoding), 1):
            place = f"{name}, recording {number}"
            if not isinstance(audio, dict) or not audio.get("segments"):
                origin.leave_out(place, "having no segment", "recording")
                continue
            whole = locate(Utterance("", str(audio.get("path"))))
            origin.files.use(whole.audio)
            for segment in audio["segments"]:
                each = _segment(segment, audio, whole, place)
                if each.split not in folders or not (
                    subsets is None or subsets & set(each.metadata["subsets"])
                ):
                    continue
                if not each.fault and not each.metadata["text"]:
                    origin.leave_out(each.name, "being marked as no speech", "segment")
                    continue
                each.split = folders[each.split]
                yield each


def _subsets_to_read(origin: CorpusSource, path: str, locate: Locator) -> set[str] | None:
    """People download one subset, with the JSON of all. Return the marks to read, or None for all."""
    wanted = origin.settings.subset
    if wanted is not None and wanted.upper() not in _SIZES:
        raise UsageError(f"--subset of GigaSpeech is one of {', '.join(_SIZES)}, not {wanted}")
    present, lacking = set[str](), set[str]()
    for audio in json_items(path, key="audios", encoding=origin.encoding):
        if isinstance(audio, dict):
            segments = [each for each in audio.get("segments") or () if isinstance(each, dict)]
            marks = {mark for each in (audio, *segments) for mark in each.get("subsets") or ()}
            (present if locate.find(str(audio.get("path"))) else lacking).update(marks)
    sizes = [size for size in _SIZES if f"{{{size}}}" in present | lacking]
    whole = [size for size in sizes if f"{{{size}}}" not in lacking]
    if wanted is None and (not lacking or not present):
        return None
    if wanted is None and whole and whole[-1] != sizes[-1]:
        wanted = whole[-1]
        origin.note(f"only the recordings of GigaSpeech's subset {wanted} are all there, so that is read")
    training = {f"{{{wanted.upper()}}}"} if wanted else present
    return training | ({"{DEV}", "{TEST}"} & present)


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
