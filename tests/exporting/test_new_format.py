"""The example in `formats/base.py` works as it stands, with one line in the registry."""

# ruff: noqa: F811 - fixtures are imported by name
import re
import sys
import textwrap
import types
from argparse import ArgumentParser

import pytest

import wdsproc
from tests.support.rows import SHARDS, small_parts, speech  # noqa: F401
from wdsproc.cli.export import add_arguments
from wdsproc.exporting import registry
from wdsproc.exporting.formats import base


@pytest.fixture
def example_format(monkeypatch):
    module = types.ModuleType("wdsproc.exporting.formats.frame_counts")
    source = re.search(r"^    from wdsproc.*?(?=^\S)", base.__doc__, re.DOTALL | re.MULTILINE)[0]
    exec(textwrap.dedent(source), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(registry.FORMATS, "frames", registry.FormatEntry(codes="frame_counts:FrameCounts"))


@pytest.mark.usefixtures("example_format", "small_parts")
def test_the_example_format_exports_beside_other_files(cli, speech, tmp_path):
    (tmp_path / "notes.txt").write_text("the user's")
    assert cli("export", speech, "-o", tmp_path, "--format", "frames", "--workers", 2).status == 0
    for split in ("train", "test"):
        samples = [sample for name in SHARDS if name.startswith(split) for sample in SHARDS[name]]
        lines = [f"{key}\t{codes.shape[1]}" for key, _, codes in samples]
        assert (tmp_path / f"{split}.tsv").read_text().splitlines() == lines
    parser = ArgumentParser()
    add_arguments(parser)
    assert "frames" in parser.format_help()
    with pytest.raises(wdsproc.UsageError, match="--parts does not apply to --format frames$"):
        wdsproc.export(speech, tmp_path, format="frames", parts=2)
