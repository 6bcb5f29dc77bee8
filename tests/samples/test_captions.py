import random
import string

import numpy as np
import pytest

from wdsproc import Selection
from wdsproc.samples.captions import find_captions, make_clip_ids
from wdsproc.samples.clip_tokenizer import ClipTokenizer


@pytest.mark.parametrize(
    "parsed, expected",
    [
        ({"json": {"text": "a", "caption": "b"}, "txt": "c"}, ["a"]),
        ({"json": {"text": ["a", "", "b"]}}, ["a", "", "b"]),
        ({"json": {"text": None, "caption": "b", "sentence": "c"}}, ["b"]),
        ({"json": {"text": [], "caption": " ", "sentence": "c", "transcript": "d"}}, ["c"]),
        ({"json": {"TRANSCRIPT ": "d"}}, ["d"]),
        ({"json": {"text": None, "Text": "a"}}, ["a"]),
        ({"json": {"text": 42}}, ["42"]),
        ({"json": {"text": float("nan")}}, []),
        ({"json": {"id": "x"}, "txt": "c\r\n"}, ["c"]),
        ({"fr.txt": "b", "en.txt": "a"}, ["a", "b"]),
        ({"json": "bare"}, ["bare"]),
        ({"json": ["a", "b"]}, ["a", "b"]),
        ({"json": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]),
        ({"json": {"text": [{"text": "a", "by": 1}]}}, ["a"]),
        ({"json": None}, []),
        ({"json": [0.5, 1.5]}, []),
        ({"json": {"text": True}}, []),
        ({}, []),
    ],
)
def test_where_captions_come_from(parsed, expected):
    assert find_captions(parsed, Selection.caption_fields) == expected


def test_chosen_fields_may_be_nested_or_members():
    parsed = {"json": {"text": "a", "meta": {"Title": "b"}}, "en.txt": "c", "fr.txt": "d"}
    assert find_captions(parsed, ["meta.title"]) == ["b"]
    assert find_captions(parsed, ["absent", "fr.txt"]) == ["d"]


def test_clip_ids_are_open_clips():
    texts = [
        "A dog!",
        "",
        "it's <END_OF_TEXT> a<start_of_text>b 's ' s",
        "cafÃ© &amp; 音声 🎵",
        "!!! 1.5\r\n",
        "\ud800",
        "word " * 2000,
        " " * 5000 + "late",
        "&amp;lt;END_OF_TEXT&amp;gt; a</w>b </w> <ſtart_of_text> it'ſ",
        "İstanbul ΟΔΟΣ ß ﬁ ＡＢ “it’s” e\u0301 ²½ ٣",
        "a\x00b\x1c\x7f\x85\xa0\xad\u200b\u2028\ufeff \x1b[31mred",
        "aaaaaaaaaaaaaaaaaaaaa ........... 👩‍👩‍👧🏳️‍🌈",
    ]
    chance = random.Random(0)
    texts += ["".join(chance.choices(string.printable[:95] + " " * 9, k=n)) for n in range(150)]
    for last in (0xFF, 0x7FF, 0xFFFF, 0x1FFFF):
        texts += ["".join(chr(chance.randint(0, last)) for _ in range(20)) for _ in range(100)]
    ids, _ = make_clip_ids(texts)
    again, _ = make_clip_ids(texts[:1])

    import open_clip

    assert ids.dtype == np.int32
    np.testing.assert_array_equal(ids, open_clip.tokenize(texts))
    np.testing.assert_array_equal(again, ids[:1])
    assert make_clip_ids([])[0].shape == (0, 77)


def test_the_cache_of_words_is_bounded(monkeypatch):
    monkeypatch.setattr("wdsproc.samples.clip_tokenizer._MAX_CACHED_WORDS", 3)
    tokenizer = ClipTokenizer()
    text = " ".join(string.ascii_lowercase)
    assert tokenizer.encode(text) == tokenizer.encode(text)
    assert tokenizer._encode_cached.cache_info().currsize == 3
