"""Made-up tokens with text, and tokenizers, for the tests of a language model's rows. Import the fixtures."""

from functools import cache

import numpy as np
import pyarrow.parquet
import pytest
import torch

from devkit.folders import byte_tokenizer, random_codes, write_folder


def spoken(codec, count, first=0, seconds=(0.2, 1.5), speakers=7):
    random = np.random.default_rng(first)
    return [
        (
            f"u{n}",
            {"text": f"Say {n}, café.", "speaker": f"s{n % speakers}"},
            random_codes(codec, random.uniform(*seconds), random),
        )
        for n in range(first, first + count)
    ]


def parquet_rows(out, split="train"):
    return [
        row
        for file in sorted(out.glob(f"data/{split}-*"))
        for row in pyarrow.parquet.read_table(file).to_pylist()
    ]


def assert_as_if_alone(model, ids, lengths, logits):
    """Check the `logits` of a packed row, which has samples of these `lengths`."""
    assert len(lengths) > 1
    start = 0
    for length in lengths:
        own = slice(start, start + length)
        torch.testing.assert_close(logits[own], model(ids[None, own]).logits[0], atol=1e-4, rtol=1e-4)
        start += length


@cache
def _tokenizer(base, as_llama):
    return byte_tokenizer(base / f"tokenizer-{as_llama}", as_llama=as_llama)


@pytest.fixture
def small(tmp_path_factory):
    """258 ids: the bytes, a BOS and an EOS."""
    return _tokenizer(tmp_path_factory.getbasetemp(), False)


@pytest.fixture
def llama(tmp_path_factory):
    return _tokenizer(tmp_path_factory.getbasetemp(), True)


SHARDS = {f"train/{n}": spoken("mimi", 20, 20 * n) for n in range(6)} | {"test/0": spoken("mimi", 5, 500)}


@cache
def _speech(base):
    return write_folder(base / "speech-tokens", "mimi", SHARDS)


@pytest.fixture
def speech(tmp_path_factory):
    """`SHARDS` as a folder. Do not change it."""
    return _speech(tmp_path_factory.getbasetemp())


@pytest.fixture
def small_parts(monkeypatch):
    """Each shard of `speech` is then a part."""
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", 1)
