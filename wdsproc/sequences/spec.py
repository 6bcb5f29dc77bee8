"""A template as it is written: one of ours, in `templates/`, or a user's file in the same form."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from wdsproc.core import limits
from wdsproc.core.errors import UsageError
from wdsproc.core.text import text_of

TEXT_PART, AUDIO_PART, BOS, EOS = "text", "audio", "bos", "eos"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_OURS = Path(__file__).with_name("templates")
_Id = Annotated[int, Meta(ge=0, lt=1 << 22)]
_Size = Annotated[int, Meta(ge=1)]
_Token = Annotated[str, Meta(min_length=1)]


class TemplateSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/templates.md describes each field."""

    row: list[_Id | _Token]
    markers: list[_Token] | None = None
    pad: _Id | _Token = "<|padding|>"
    code: str = "<|audio_{book}_{code}|>"
    text: str | list[str] = "{text}"
    drop_repeats: bool = False
    first_id: _Id | None = None
    expects: dict[int, str] = {}
    codecs: list[str] = []
    codebooks: _Size | None = None
    codebook_size: _Size | None = None

    @property
    def wordings(self) -> list[str]:
        return [] if TEXT_PART not in self.row else [self.text] if isinstance(self.text, str) else self.text

    @property
    def tokens(self) -> list[str]:
        """Those that the row and the padding name."""
        named = (item for item in (*self.row, self.pad) if isinstance(item, str))
        return [name for name in dict.fromkeys(named) if name not in (TEXT_PART, AUDIO_PART, BOS, EOS)]


def read_spec(name: str | os.PathLike[str]) -> TemplateSpec:
    given = _fields(os.fspath(name))
    try:
        spec = msgspec.convert(given, TemplateSpec, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"the template {name} is wrong: {error}") from error
    faults = {
        "its row must have `audio` once, and `text` at most once": spec.row.count(AUDIO_PART) != 1
        or spec.row.count(TEXT_PART) > 1,
        "its `text` is empty": TEXT_PART in spec.row and not spec.wordings,
        "its `pad` must be a token, an id or `eos`": spec.pad in (TEXT_PART, AUDIO_PART, BOS),
        "its `code` may use only {book}, {code} and {n}": {*PLACEHOLDER.findall(spec.code)}
        - {"book", "code", "n"},
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise UsageError(f"the template {name} is wrong: {fault}")
    return spec


def _fields(name: str) -> dict[str, Any]:
    ours = {path.stem: path for path in sorted(_OURS.glob("*.yaml"))}
    path = ours.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"--template {name} is no file, and none of {', '.join(ours)}")
    try:
        if path.stat().st_size > limits.TEMPLATE_LENGTH:
            raise ValueError(f"it is larger than the limit of {limits.TEMPLATE_LENGTH >> 20} MiB")
        text = text_of(path.read_bytes())
        given = json.loads(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
        json.dumps(given, ensure_ascii=False, skipkeys=True, default=str).encode()  # half a surrogate pair
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"the template {name} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(given, dict):
        raise UsageError(f"the template {name} must hold keys and values, such as `row: [text, audio]`")
    if "extends" not in given:
        return given
    if (base := str(given.pop("extends"))) not in ours:
        raise UsageError(f"the template {name} extends {base}, which is none of {', '.join(ours)}")
    return _fields(base) | given


def _parse_yaml(text: str) -> Any:
    """Parse YAML, unless it would be too long with every alias written out.

    Ten aliases of ten aliases, and so on, fill any memory in a few lines. Merge keys do so while they are
    loaded, so the count is taken on the parser's nodes. An alias inside its own anchor also ends here.
    """
    pending = [yaml.compose(text, yaml.SafeLoader)]
    length = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        elif isinstance(node, yaml.MappingNode):
            for key_and_value in node.value:
                pending.extend(key_and_value)
        if node is not None:
            length += len(node.value)  # a scalar's characters, or a collection's entries
        if length > limits.TEMPLATE_LENGTH:
            raise ValueError(
                "with its aliases written out, it is longer than the limit of "
                f"{limits.TEMPLATE_LENGTH:,} characters"
            )
    return yaml.safe_load(text)
