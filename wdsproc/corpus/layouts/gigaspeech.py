"""GigaSpeech's raw release: long recordings, and one JSON document that lists their segments.

Recordings and segments carry tags such as `{XS}`, `{L}` and `{DEV}`, which say what subsets they belong to.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.reading.content import read_file
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.tables.json_lists import json_items
from wdsproc.corpus.tables.manifests import parse_seconds
from wdsproc.corpus.utterances import Utterance

_PUNCTUATION = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_PUNCTUATION_TAG = re.compile(rf"\s*<({'|'.join(_PUNCTUATION)})>")
_NOT_SPEECH_TAG = re.compile(r"<(SIL|MUSIC|NOISE|OTHER)>")
_TRAINING_SUBSETS = ("XS", "S", "M", "L", "XL")  # Each subset contains those before it.
_BYTES_TO_RECOGNIZE = 4096


def files(corpus: CorpusSource) -> list[str]:
    """List the JSON files that begin with a list `audios`. In a folder, their names must say GigaSpeech."""
    pattern = r".*gigaspeech.*" if corpus.files.is_folder else ".*"
    paths = []
    for path in corpus.files_named(pattern, "json"):
        beginning = read_file(os.path.join(corpus.folder, path), length=_BYTES_TO_RECOGNIZE)
        if re.search(rb'"audios"\s*:\s*\[', beginning):
            paths.append(path)
    return paths


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    """Yield the segments with speech that are in the wanted splits and subset."""
    output_splits = corpus.choose_splits(("train", "dev", "test"))
    for path in files(corpus):
        full_path = os.path.join(corpus.folder, path)
        corpus.files.mark_used(full_path)
        locator = Locator(corpus, full_path)
        wanted_tags = _choose_tags(corpus, full_path, locator)
        for number, entry in enumerate(json_items(full_path, key="audios", encoding=corpus.encoding), 1):
            place = f"{path}, recording {number}"
            if not isinstance(entry, dict) or not entry.get("segments"):
                corpus.leave_out(place, "having no segment", "recording")
                continue
            recording = locator.locate(Utterance(name="", audio=str(entry.get("path")), place=place))
            corpus.files.mark_used(recording.audio)
            for segment in entry["segments"]:
                utterance = _parse_segment(segment, entry, recording)
                if utterance.split not in output_splits:
                    continue
                if wanted_tags is not None and wanted_tags.isdisjoint(utterance.metadata["subsets"]):
                    continue
                if not utterance.fault and not utterance.metadata["text"]:
                    corpus.leave_out(utterance.name, "being marked as no speech", "segment")
                    continue
                utterance.split = output_splits[utterance.split]
                yield utterance


def _choose_tags(corpus: CorpusSource, path: str, locator: Locator) -> set[str] | None:
    """Return the tags of the segments to read, or None to read all.

    People download the recordings of one subset, but get the JSON of all subsets. So without `--subset`, the
    largest subset whose recordings are all there is read.
    """
    subset = corpus.settings.subset
    if subset is not None and subset.upper() not in _TRAINING_SUBSETS:
        raise UsageError(f"--subset of GigaSpeech is one of {', '.join(_TRAINING_SUBSETS)}, not {subset}")
    present_tags, missing_tags = _collect_tags(corpus, path, locator)
    if subset is None:
        if not missing_tags or not present_tags:
            return None
        listed = [name for name in _TRAINING_SUBSETS if _tag_of(name) in present_tags | missing_tags]
        complete = [name for name in listed if _tag_of(name) not in missing_tags]
        if not complete or complete[-1] == listed[-1]:
            return present_tags
        subset = complete[-1]
        corpus.add_note(f"only the recordings of GigaSpeech's subset {subset} are all there, so that is read")
    held_out_tags = {"{DEV}", "{TEST}"} & present_tags
    return {_tag_of(subset.upper())} | held_out_tags


def _collect_tags(corpus: CorpusSource, path: str, locator: Locator) -> tuple[set[str], set[str]]:
    """Return the tags of the recordings that are on disk, and the tags of the recordings that are missing."""
    present_tags: set[str] = set()
    missing_tags: set[str] = set()
    for entry in json_items(path, key="audios", encoding=corpus.encoding):
        if not isinstance(entry, dict):
            continue
        tags = set(entry.get("subsets") or ())
        for segment in entry.get("segments") or ():
            if isinstance(segment, dict):
                tags.update(segment.get("subsets") or ())
        if locator.find(str(entry.get("path"))):
            present_tags |= tags
        else:
            missing_tags |= tags
    return present_tags, missing_tags


def _tag_of(subset: str) -> str:
    return "{" + subset + "}"


def _parse_segment(segment: Any, entry: dict[str, Any], recording: Utterance) -> Utterance:
    """Make the utterance of one segment. `entry` is what the JSON says about the whole `recording`."""
    if not isinstance(segment, dict):
        segment = {}
    tags = segment.get("subsets") or entry.get("subsets") or []
    tagged_text = str(segment.get("text_tn") or "")
    text = _NOT_SPEECH_TAG.sub("", tagged_text)
    text = _PUNCTUATION_TAG.sub(lambda tag: _PUNCTUATION[tag[1]], text)
    metadata = {
        "text": " ".join(text.split()),
        "text_tn": tagged_text,
        "subsets": tags,
        "recording": entry.get("aid"),
    }
    for name in ("source", "category", "title", "url"):
        if name in entry:
            metadata[name] = entry[name]
    if segment.get("speaker") not in (None, "N/A"):
        metadata["speaker"] = segment["speaker"]

    if "{TEST}" in tags:
        split = "test"
    elif "{DEV}" in tags:
        split = "dev"
    else:
        split = "train"
    utterance = Utterance(
        name=str(segment.get("sid")),
        audio=recording.audio,
        metadata=metadata,
        fault=recording.fault,
        place=recording.place,
        split=split,
    )
    try:
        start = parse_seconds(segment.get("begin_time"), "begin_time")
        end = parse_seconds(segment.get("end_time"), "end_time")
    except DataError as error:
        utterance.fault = error.detail
    else:
        utterance.start = start
        utterance.end = end
    return utterance
