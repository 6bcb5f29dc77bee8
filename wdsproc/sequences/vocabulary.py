"""Load a Hugging Face tokenizer, add tokens to it, and encode text so that it stays nothing but text."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from wdsproc.core.errors import UsageError, first_line, require


class LoadedTokenizer(Protocol):
    """The methods by which a tokenizer of transformers is recognised. That package is optional."""

    def get_vocab(self) -> dict[str, int]: ...

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> object: ...


TokenizerSource = str | os.PathLike[str] | LoadedTokenizer
"""A name on the Hub, a folder, a `tokenizer.json`, or a tokenizer that is loaded already."""


def load_tokenizer(source: TokenizerSource) -> Any:
    """Return a tokenizer that the caller may change. One that is loaded already is therefore copied."""
    if not isinstance(source, (str, os.PathLike)):
        if not hasattr(source, "get_vocab") or not hasattr(source, "save_pretrained"):
            raise UsageError(
                f"tokenizer is a {type(source).__name__}, not a name, a path or transformers' tokenizer"
            )
        return deepcopy(source)

    transformers = require("transformers", "transformers", "--tokenizer")
    path = Path(source).expanduser()
    try:
        if path.is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            name = str(path) if path.exists() else os.fspath(source)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers passes on whatever its parsers and its Hub client raise.
        if path.is_dir() and not any(path.glob("tokenizer*")):
            raise UsageError(
                f"--tokenizer {source} has no vocabulary: its tokenizer files are missing"
            ) from error
        raise UsageError(f"--tokenizer {source} does not load: {first_line(error)}") from error
    # A folder that has only a config.json loads as a tokenizer of nothing but special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise UsageError(f"--tokenizer {source} has no vocabulary: its tokenizer files are missing")
    return tokenizer


def place_tokens(vocabulary: dict[str, int], tokens: Sequence[str], min_id: int) -> tuple[int, list[str]]:
    """Find consecutive ids for `tokens`. Return the first id, and the tokens that must be added for that.

    A vocabulary that has the tokens in that order needs none. Otherwise they come after its own ids, and
    unused tokens fill any gap up to `min_id`. A name that is taken gets underscores at its end.
    """
    first_id = vocabulary.get(tokens[0], -1)
    if all(vocabulary.get(token) == token_id for token_id, token in enumerate(tokens, first_id)):
        return first_id, []

    vocab_size = max(vocabulary.values(), default=-1) + 1
    fillers = [f"<|unused_{token_id}|>" for token_id in range(vocab_size, min_id)]
    taken = set(vocabulary)
    added_tokens = []
    for token in (*fillers, *tokens):
        while token in taken:
            token += "_"
        added_tokens.append(token)
        taken.add(token)
    return max(vocab_size, min_id), added_tokens


def extend_tokenizer(tokenizer: Any, added_tokens: Sequence[str], vocab_size: int, pad_id: int) -> None:
    """Add the tokens in place, check that the tokenizer then has `vocab_size` ids, and set its padding."""
    from tokenizers import AddedToken

    tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in added_tokens])
    if added_tokens and tokenizer.convert_tokens_to_ids(added_tokens[-1]) != vocab_size - 1:
        raise UsageError(
            f"{tokenizer.name_or_path} has gaps in its ids, so tokens cannot be added after them"
        )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)


def find_surrounding_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before any text, such as its BOS token, and those after it."""
    bare_ids = tokenizer.encode("a", add_special_tokens=False)
    all_ids = tokenizer.encode("a", add_special_tokens=True)
    if not bare_ids or bare_ids[0] not in all_ids:
        return [], []
    start = all_ids.index(bare_ids[0])
    return all_ids[:start], all_ids[start + len(bare_ids) :]


class TextEncoder:
    """Encodes text such that it never becomes a special token, a marker or a code, whatever it spells.

    The ids from `first_reserved_id` on, and those in `reserved_ids`, count as special too. A fast tokenizer
    is rebuilt from its JSON for that. A tokenizer that is written in Python is copied.
    """

    def __init__(self, tokenizer: Any, first_reserved_id: int, reserved_ids: Collection[int]) -> None:
        self._python_tokenizer: Any = None
        self._backend_json = ""
        if not hasattr(tokenizer, "backend_tokenizer"):
            self._python_tokenizer = deepcopy(tokenizer)
            return

        config = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        special_ids = set()
        for token in config["added_tokens"]:
            if token["id"] >= first_reserved_id or token["id"] in reserved_ids:
                token["special"] = True
            if token["special"]:
                special_ids.add(token["id"])
        _hide_from_unigram_model(config, special_ids - {tokenizer.unk_token_id})
        self._backend_json = json.dumps(config)

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self._python_tokenizer is not None:
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return [self._python_tokenizer.encode(text, **options) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the backend out, since a pickled one forgets that it must not match special tokens."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @property
    def digest(self) -> str:
        """A hash of the fast tokenizer's JSON, or of the Python tokenizer's vocabulary."""
        description = self._backend_json
        if not description:
            description = ascii(sorted(self._python_tokenizer.get_vocab().items()))
        return hashlib.sha256(description.encode()).hexdigest()

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self._backend_json)
        backend.encode_special_tokens = True  # This makes it encode a special token's name as plain text.
        return backend


def _hide_from_unigram_model(config: dict[str, Any], token_ids: set[int]) -> None:
    """Give these tokens names that no text has, since a Unigram model, such as T5's, finds them by itself."""
    if config["model"].get("type") != "Unigram":
        return
    pieces = config["model"]["vocab"]  # Each piece is a name and a score, and its place is its id.
    for token in config["added_tokens"]:
        if token["id"] in token_ids and token["id"] < len(pieces):
            hidden_name = f"\uffff{token['id']}\uffff"
            token["content"] = hidden_name
            pieces[token["id"]][0] = hidden_name
