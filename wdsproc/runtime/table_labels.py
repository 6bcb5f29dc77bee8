"""Matching shards with their side tables by the names of the files.

A file's label is the part of its address that tells it from the other files of its list. So `audio_07.tar`
and `manifest_7.json` both have the label `("7",)`.
"""

import os
import re
from collections.abc import Sequence

from wdsproc.storage.registry import make_absolute
from wdsproc.storage.sources import TABLE_SUFFIX, TAR_SUFFIX, redact

_Label = tuple[str, ...]
_NUMBER_OR_WORD = re.compile(r"[0-9]+|[^\W\d_]+")


class FileLabels:
    """The labels of a list of shards and of an equally long list of tables."""

    def __init__(self, shard_urls: Sequence[str], table_urls: Sequence[str]) -> None:
        self._shard_urls = shard_urls
        self._table_urls = table_urls
        shard_words = _find_differing_words(shard_urls)
        table_words = _find_differing_words(table_urls)
        in_both_lists = set().union(*shard_words) & set().union(*table_words)
        self._shard_labels = [_make_label(words, in_both_lists) for words in shard_words]
        self._table_labels = [_make_label(words, in_both_lists) for words in table_words]

    def match(self) -> list[int] | None:
        """Return the position of each shard's table, if each shard has the label of just one table."""
        positions = {label: position for position, label in enumerate(self._table_labels)}
        if len(positions) < len(self._table_labels) or positions.keys() != set(self._shard_labels):
            return None
        return [positions[label] for label in self._shard_labels]

    def find_contradiction(self) -> str | None:
        """Describe the first table that is named like another shard than the one at its own position."""
        shard_by_label = dict(zip(self._shard_labels, self._shard_urls, strict=True))
        for position, label in enumerate(self._table_labels):
            if label and label != self._shard_labels[position] and label in shard_by_label:
                table = redact(self._table_urls[position])
                shard = redact(self._shard_urls[position])
                return f"{table} would go to {shard}, and is named like {redact(shard_by_label[label])}"
        return None


def _find_differing_words(urls: Sequence[str]) -> list[list[str]]:
    """Split each address into words and numbers, and drop those with which all addresses begin or end."""
    word_lists = []
    for url in urls:
        address = redact(make_absolute(url))
        stem = TABLE_SUFFIX.sub("", TAR_SUFFIX.sub("", address))
        words = _NUMBER_OR_WORD.findall(stem.lower())
        word_lists.append([word.lstrip("0") or "0" for word in words])
    prefix_length = len(os.path.commonprefix(word_lists))
    word_lists = [words[prefix_length:] for words in word_lists]
    suffix_length = len(os.path.commonprefix([words[::-1] for words in word_lists]))
    return [words[: len(words) - suffix_length] for words in word_lists]


def _make_label(words: list[str], in_both_lists: set[str]) -> _Label:
    """Keep the numbers, and the words that occur among both the shards and the tables."""
    return tuple(word for word in words if word.isdigit() or word in in_both_lists)
