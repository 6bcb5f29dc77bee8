"""A Hugging Face tokenizer: loading it, adding tokens to it, and encoding text as nothing but text."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from wdsproc.core.errors import UsageError, first_line, require


def load_tokenizer(given: Any) -> Any:
    """From a Hub name, a folder, a `tokenizer.json`, or a tokenizer, which is copied."""
    if not isinstance(given, (str, os.PathLike)):
        if not hasattr(given, "get_vocab") or not hasattr(given, "save_pretrained"):
            raise UsageError(
                f"tokenizer is a {type(given).__name__}, not a name, a path or transformers' tokenizer"
            )
        return deepcopy(given)
    transformers, path = require("transformers", "transformers", "--tokenizer"), Path(given).expanduser()
    try:
        if path.is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        else:
            name = str(path) if path.exists() else os.fspath(given)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # it raises whatever its parsers and its Hub client raise
        raise UsageError(f"--tokenizer {given} does not load: {first_line(error)}") from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # as a folder with only a config.json gives
        raise UsageError(f"--tokenizer {given} has no vocabulary: its tokenizer files are missing")
    return tokenizer


def placed(vocabulary: dict[str, int], names: Sequence[str], least: int) -> tuple[int, list[str]]:
    """The id of the first of `names`, which follow each other, and the tokens to add for that.

    A tokenizer that has them so already needs none. Otherwise they come after its own ids, from `least` on.
    """
    first = vocabulary.get(names[0], -1)
    if all(vocabulary.get(name) == number for number, name in enumerate(names, first)):
        return first, []
    size, taken = max(vocabulary.values(), default=-1) + 1, set(vocabulary)
    added = []
    for name in (*(f"<|unused_{number}|>" for number in range(size, least)), *names):
        added.append(next(free for n in count() if (free := name + "_" * n) not in taken))
        taken.add(added[-1])
    return max(size, least), added


def extend(tokenizer: Any, added: Sequence[str], size: int, pad_id: int) -> None:
    """In place, to `size` ids."""
    from tokenizers import AddedToken

    tokenizer.add_tokens([AddedToken(name, normalized=False, special=False) for name in added])
    if added and tokenizer.convert_tokens_to_ids(added[-1]) != size - 1:
        raise UsageError(
            f"{tokenizer.name_or_path} has gaps in its ids, so tokens cannot be added after them"
        )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)


def opening_ids(tokenizer: Any) -> list[int]:
    """What it puts before any text."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []


class TextEncoder:
    """Text never becomes a special token, nor one of the `reserved` ids, whatever it spells."""

    def __init__(self, tokenizer: Any, first_reserved: int, reserved: Collection[int]) -> None:
        self._in_python, self._described = None, ""
        if not hasattr(tokenizer, "backend_tokenizer"):
            self._in_python = deepcopy(tokenizer)
            return
        described = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in described["added_tokens"]:
            token["special"] |= token["id"] >= first_reserved or token["id"] in reserved
        special = {token["id"] for token in described["added_tokens"] if token["special"]}
        _hide(described, special - {tokenizer.unk_token_id})
        self._described = json.dumps(described)

    def __call__(self, texts: list[str]) -> list[list[int]]:
        if self._in_python is not None:
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return [self._in_python.encode(text, **options) for text in texts]
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def __getstate__(self) -> dict[str, Any]:
        """A pickled backend forgets that it must not match special tokens."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @property
    def digest(self) -> str:
        described = self._described or ascii(sorted(self._in_python.get_vocab().items()))  # type: ignore[union-attr]
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self._described)
        backend.encode_special_tokens = True
        return backend


def _hide(described: dict[str, Any], ids: set[int]) -> None:
    """A Unigram model, such as T5's, finds its special tokens by itself, so they get names no text has."""
    if described["model"].get("type") == "Unigram":
        pieces = described["model"]["vocab"]
        for token in described["added_tokens"]:
            if token["id"] in ids and token["id"] < len(pieces):
                token["content"] = pieces[token["id"]][0] = f"\uffff{token['id']}\uffff"
