"""Read a template as it is written: a built-in one from `templates/`, or a user's file in the same form."""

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
from wdsproc.sequences.frames.spec import AnyFrameSpec

# These four words have a meaning of their own in a template's row. Any other string there is a token.
TEXT_PART = "text"
AUDIO_PART = "audio"
BOS = "bos"
EOS = "eos"

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
"""Matches a name in braces, such as `{speaker}`, and captures the name."""

_BUILT_IN_FOLDER = Path(__file__).with_name("templates")
_Id = Annotated[int, Meta(ge=0, lt=1 << 22)]
_Size = Annotated[int, Meta(ge=1)]
_Token = Annotated[str, Meta(min_length=1)]


class TemplateSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of a template's file. docs/templates.md describes it for users.

    Attributes:
        row: The parts of a row in order: `text`, `audio`, `bos`, `eos`, tokens and ids.
        markers: The tokens to add before the codes. None stands for the row's tokens that a tokenizer lacks.
        pad: The padding, as a token, an id or `eos`.
        code: The pattern for the names of the codes' tokens. `{n}` in it counts from the first marker.
        text: The wording of the text with fields of the sample's JSON, or several wordings to try in turn.
        drop_repeats: Whether a frame is dropped if its first code is that of the frame before.
        first_id: The id of the first marker in the trainer for which the template was written.
        expects: Some tokens of that trainer's tokenizer, by their ids.
        codecs: The codecs that the template fits. It fits any if this is empty.
        codebooks: The number of codebooks that the template fits.
        codebook_size: The number of codes in each. Both are needed for packed codes, which have no recipe.
    """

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
        """The wordings of the text as a list, which is empty if the row has no text."""
        if TEXT_PART not in self.row:
            return []
        if isinstance(self.text, str):
            return [self.text]
        return self.text

    @property
    def tokens(self) -> list[str]:
        """The tokens that the row and the padding name, each once and in order."""
        strings = [item for item in (*self.row, self.pad) if isinstance(item, str)]
        return [
            string for string in dict.fromkeys(strings) if string not in (TEXT_PART, AUDIO_PART, BOS, EOS)
        ]


def read_spec(name: str | os.PathLike[str]) -> TemplateSpec | AnyFrameSpec:
    """Read and check the built-in template of this name, or else the file at this path.

    A template that states a `kind` keeps frames whole. Any other makes a line of ids.
    """
    content = _read_with_base(os.fspath(name))
    spec_type: Any = AnyFrameSpec if "kind" in content else TemplateSpec
    try:
        spec = msgspec.convert(content, spec_type, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"the template {name} is wrong: {error}") from error
    if isinstance(spec, TemplateSpec):
        fault = _find_fault(spec)
        if fault:
            raise UsageError(f"the template {name} is wrong: {fault}")
    return spec


def _find_fault(spec: TemplateSpec) -> str | None:
    """Describe the first rule that the template breaks, among those that its types cannot express."""
    if spec.row.count(AUDIO_PART) != 1 or spec.row.count(TEXT_PART) > 1:
        return "its row must have `audio` once, and `text` at most once"
    if TEXT_PART in spec.row and not spec.wordings:
        return "its `text` is empty"
    if spec.pad in (TEXT_PART, AUDIO_PART, BOS):
        return "its `pad` must be a token, an id or `eos`"
    if set(PLACEHOLDER.findall(spec.code)) - {"book", "code", "n"}:
        return "its `code` may use only {book}, {code} and {n}"
    return None


def _read_with_base(name: str) -> dict[str, Any]:
    """Return a template's keys and values, on top of those of the built-in template that it `extends`."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN_FOLDER.glob("*.yaml"))}
    path = built_in.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"--template {name} is no file, and none of {', '.join(built_in)}")
    try:
        content = _parse_file(path)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        one_line = " ".join(str(error).split())
        raise UsageError(f"the template {name} cannot be read: {one_line}") from error
    if not isinstance(content, dict):
        raise UsageError(f"the template {name} must hold keys and values, such as `row: [text, audio]`")

    if "extends" not in content:
        return content
    base = str(content.pop("extends"))
    if base not in built_in:
        raise UsageError(f"the template {name} extends {base}, which is none of {', '.join(built_in)}")
    return _read_with_base(base) | content


def _parse_file(path: Path) -> Any:
    """Parse a file as JSON if its name ends in `.json`, and else as YAML."""
    if path.stat().st_size > limits.TEMPLATE_LENGTH:
        raise ValueError(f"it is larger than the limit of {limits.TEMPLATE_LENGTH >> 20} MiB")
    text = text_of(path.read_bytes())
    parse = json.loads if path.suffix.lower() == ".json" else _parse_yaml
    content = parse(text)
    # Encoding the content raises a ValueError if any string in it has half a surrogate pair.
    json.dumps(content, ensure_ascii=False, skipkeys=True, default=str).encode()
    return content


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
            length += len(node.value)  # This counts a scalar's characters, or a collection's entries.
        if length > limits.TEMPLATE_LENGTH:
            raise ValueError(
                "with its aliases written out, it is longer than the limit of "
                f"{limits.TEMPLATE_LENGTH:,} characters"
            )
    return yaml.safe_load(text)
