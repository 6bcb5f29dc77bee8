"""A folder tree of audio, alone or with a `.txt` or `.json` beside each file.

That takes in LibriSpeech, with a `.trans.txt` for each chapter, and LibriTTS, with two texts for each file.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import partial

from wdsproc.core.errors import DataError
from wdsproc.corpus.files import Paths, file_type
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.recordings import recording_extension
from wdsproc.corpus.rows import Content, Row, bad_row, file_versions, read_file
from wdsproc.corpus.splits import is_train, split_in
from wdsproc.corpus.tables import pairs
from wdsproc.samples import fields
from wdsproc.storage.spill import Spill

_BESIDE = ("txt", "json")


def files(origin: Origin) -> Paths:
    return origin.with_extension(fields.AUDIO)


def rows(origin: Origin) -> Iterator[Row]:
    texts, listed = Spill(), Spill()
    for path in origin.with_extension(_BESIDE):
        texts.add(f"{os.path.splitext(path)[0]}.{file_type(path)}", path)
        if path.endswith(".trans.txt"):
            for number, name, text, fault in pairs(origin.lines(os.path.join(origin.folder, path))):
                listed.add(
                    posixpath.join(posixpath.dirname(path), name),
                    (name, f"{path}, line {number}", text, fault),
                )

    # LibriSpeech's parts are surely splits. Another folder's name may only happen to begin like one's.
    top = origin.own_split("") or ""
    split_of = origin.own_split if re.fullmatch(r"(dev|test)-(clean|other)", top) else split_in
    if top and not is_train(top) and not origin.split and not all(map(split_of, files(origin))):
        origin.note(f"{origin.path} is named like a held-out split, but will load as train: see --split")

    def text_named(*names: str) -> list[str]:
        return [os.path.join(origin.folder, path) for name in names for path in texts.get(name)][-1:]

    for split, path in origin.by_split(files(origin), split_of):
        name = os.path.splitext(path)[0]
        beside = [each for kind in _BESIDE for each in text_named(f"{path}.{kind}", f"{name}.{kind}")]
        spoken = text_named(f"{name}.normalized.txt")
        columns = dict(
            zip(
                ("text", "text_original"),
                spoken and spoken + text_named(f"{name}.original.txt"),
                strict=False,
            )
        )
        paths, lines = [os.path.join(origin.folder, path), *beside], listed.take(name)
        about = {"text": lines[0][2]} if lines else {}
        if (lines or spoken) and (speaker := re.match(r"(\d+)[-_]\d+[-_]", posixpath.basename(name))):
            about["speaker"] = speaker[1]
        for each in (*paths, *columns.values()):
            origin.files.use(each)
        try:
            versions = file_versions([*paths, *columns.values()])
            for _, place, text, fault in lines:
                if fault or text != about["text"]:
                    raise DataError(
                        "bad_row", f"{place}: {fault or 'it has another text on an earlier line'}"
                    )
        except DataError as error:
            yield bad_row(name, path, split, error.detail)
            continue
        size, version = sum(size for size, _ in versions), (versions, about) if about else versions
        yield Row(name, path, split, size, version, partial(_load, origin, about, columns, *paths))
    for name, place, *_ in listed:
        if origin.is_asked(place):
            origin.leave_out(f"{name} ({place})", "having no packed sound", "row")


def _load(
    origin: Origin, about: dict[str, str], columns: dict[str, str], recording: str, *beside: str
) -> Content:
    data = read_file(recording)
    content = Content({recording_extension(recording, data): data})
    about = {name: _text_member(origin, path).decode().strip() for name, path in columns.items()} | about
    content.metadata = {name: value for name, value in about.items() if not origin.drops(name)}
    for path in beside:
        try:
            content.members[file_type(path)] = _text_member(origin, path)
        except DataError as error:
            raise DataError(error.code, f"{os.path.basename(path)}: {error.detail}") from error
    return content


def _text_member(origin: Origin, path: str) -> bytes:
    data, is_json = read_file(path), file_type(path) == "json"
    code = "bad_json" if is_json else "bad_text"
    text = fields.read_text(data, code, origin.encoding)
    document = fields.parse_json(text) if is_json else None
    if isinstance(document, dict) and any(map(origin.drops, document)):
        return fields.json_bytes({name: value for name, value in document.items() if not origin.drops(name)})
    return text.encode()
