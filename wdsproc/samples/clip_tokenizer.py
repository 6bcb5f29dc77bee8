"""CLIP's text tokenizer, which gives the same ids as `open_clip.tokenize`.

Importing open_clip loads all of its models, which takes seconds and hundreds of megabytes. So this module
builds the tokenizer with the `tokenizers` library, from CLIP's published merges in `clip_vocabulary/`.
"""

import gzip
import html
from functools import lru_cache
from importlib import resources

START_TOKEN = 49406
END_TOKEN = 49407

_SPECIAL_TOKENS = {"<start_of_text>": START_TOKEN, "<end_of_text>": END_TOKEN}
# A word is a special token, an English contraction, a run of letters, one digit, or a run of other signs.
_WORD_PATTERN = r"<start_of_text>|<end_of_text>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_END_OF_WORD = "</w>"
_MAX_CACHED_WORDS = 1 << 16


class ClipTokenizer:
    """Turns text into CLIP's ids: it cleans the text, splits it into words, and merges each word's bytes."""

    def __init__(self) -> None:
        # These libraries are imported late, so that a command which needs no CLIP ids does not wait for them.
        import ftfy
        import regex
        from tokenizers.models import BPE

        self._fix_text = ftfy.fix_text
        self._word_pattern = regex.compile(_WORD_PATTERN, regex.IGNORECASE)
        self._byte_symbols = _make_byte_symbols()
        merges = _read_merges()
        vocabulary = _make_vocabulary(list(self._byte_symbols.values()), merges)
        self._model = BPE(vocabulary, merges, end_of_word_suffix=_END_OF_WORD)
        self._encode_cached = lru_cache(maxsize=_MAX_CACHED_WORDS)(self._encode_clean_text)

    def encode(self, text: str) -> list[int]:
        """Return the ids of the text, without the start and end tokens."""
        if text.isascii() and text.isprintable() and "&" not in text:
            # ftfy takes most of the time, and changes nothing in printable ASCII without an HTML entity.
            # No token spans a space, so such text can be looked up word by word.
            return [token for word in text.lower().split() for token in self._encode_cached(word)]
        text = self._fix_text(text)
        text = html.unescape(html.unescape(text))  # CLIP undoes two levels of escaping.
        text = " ".join(text.split())
        return self._encode_clean_text(text.lower())

    def _encode_clean_text(self, text: str) -> list[int]:
        """Return the ids of text that is already mended and in lower case."""
        ids = []
        for word in self._word_pattern.findall(text):
            if word in _SPECIAL_TOKENS:
                ids.append(_SPECIAL_TOKENS[word])
                continue
            # Latin-1 gives one character for each byte, which `translate` replaces by the byte's symbol.
            symbols = word.encode().decode("latin-1").translate(self._byte_symbols)
            for token in self._model.tokenize(symbols):
                ids.append(token.id)
        return ids


def _make_byte_symbols() -> dict[int, str]:
    """Return the character that stands for each byte in the merges, in the order of the bytes' ids.

    A byte that is a visible character in Latin-1 stands for itself. The others take characters from 256 on.
    """
    visible = [*range(ord("!"), ord("~") + 1), *range(ord("¡"), ord("¬") + 1), *range(ord("®"), ord("ÿ") + 1)]
    symbols = {byte: chr(byte) for byte in visible}
    invisible = [byte for byte in range(256) if byte not in symbols]
    for number, byte in enumerate(invisible):
        symbols[byte] = chr(256 + number)
    return symbols


def _read_merges() -> list[tuple[str, str]]:
    """Return the pairs of symbols that are merged, in order of priority."""
    path = resources.files("wdsproc.samples") / "clip_vocabulary" / "merges.txt.gz"
    merges = []
    for line in gzip.decompress(path.read_bytes()).decode().split("\n"):
        left, right = line.split(" ")
        merges.append((left, right))
    return merges


def _make_vocabulary(byte_symbols: list[str], merges: list[tuple[str, str]]) -> dict[str, int]:
    """Number the tokens: first the bytes, then the bytes that end a word, then the result of each merge."""
    tokens = list(byte_symbols)
    tokens += [symbol + _END_OF_WORD for symbol in byte_symbols]
    tokens += [left + right for left, right in merges]
    return {token: number for number, token in enumerate(tokens)}
