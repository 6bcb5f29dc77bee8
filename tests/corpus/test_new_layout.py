"""The example in `layouts/__init__.py` works as it stands, with one line in the registry."""

import re
import textwrap
import types
from pathlib import Path

import pytest
from msgspec import structs

import wdsproc
from devkit.shards import audio
from devkit.toy import TOY
from tests.support.sources import write_files
from wdsproc.corpus import layouts, registry


@pytest.fixture
def example_layout(tmp_path, monkeypatch):
    module = types.ModuleType("prompts")
    source = re.search(r"^    import os.*?(?=^\S)", layouts.__doc__, re.DOTALL | re.MULTILINE)[0]
    exec(textwrap.dedent(source), vars(module))
    monkeypatch.setattr(registry, "LAYOUTS", {"prompts": module, **registry.LAYOUTS})
    monkeypatch.setattr("wdsproc.corpus.listing.LAYOUTS", registry.LAYOUTS)
    monkeypatch.chdir(tmp_path)
    write_files(Path("corpus/dev"), {"prompts.lst": "a1 hello there", "sound/a1.wav": audio(1, format="WAV")})
    return module


def tokenize_and_load(where):
    assert wdsproc.tokenize("corpus", "out", TOY, run=wdsproc.RunSettings(workers=0)).exit_code == 0
    return [(sample["__key__"], sample["text"]) for sample in wdsproc.load("out", split="dev", where=where)]


def test_the_example_gives_the_sound_its_text_and_split(example_layout):
    assert tokenize_and_load("seconds == 1") == [("a1", "hello there")]


def test_an_end_without_a_start_cuts_from_the_beginning(example_layout):
    whole = example_layout.utterances
    example_layout.utterances = lambda corpus: (structs.replace(each, end=0.5) for each in whole(corpus))
    assert tokenize_and_load("seconds == 0.5") == [("a1", "hello there")]
