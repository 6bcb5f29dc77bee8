"""A precision that a codec refuses stops a job at once, but a folder that has it can still be read."""

from dataclasses import replace

import pytest

import wdsproc
from devkit.shards import audio, write_tar
from wdsproc.codecs import encoder
from wdsproc.codecs.registry import CODECS
from wdsproc.codecs.settings import PRECISIONS


@pytest.fixture
def shard(tmp_path):
    return write_tar(tmp_path / "a.tar", {"a.flac": audio(2), "a.txt": b"hello"})


@pytest.mark.parametrize("codecs", ["neucodec", "mimi,xcodec2"])
@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_no_codec_is_loaded_and_nothing_is_written(cli, shard, tmp_path, monkeypatch, codecs, engine):
    monkeypatch.setattr(encoder, "load_codec", lambda _: pytest.fail("a codec was loaded"))
    out = tmp_path / "out"
    result = cli("tokenize", shard, "-o", out, "--codec", codecs, "--engine", engine, "--precision", "bf16")
    assert result.status == 2
    assert "cannot run at --precision bf16" in result.err
    assert not out.exists()


def test_the_tokenizer_for_single_clips_refuses_it_too():
    with pytest.raises(wdsproc.UsageError, match="use --precision fp32"):
        wdsproc.AudioTokenizer("xcodec2", precision="bf16")


def test_a_folder_that_was_made_at_bf16_still_opens(cli, shard, tmp_path, monkeypatch, tiny_weights):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setitem(CODECS, "xcodec2", replace(CODECS["xcodec2"], precisions=PRECISIONS))
        settings = wdsproc.CodecSettings("xcodec2", str(tiny_weights("xcodec2")), precision="bf16")
        wdsproc.tokenize(shard, out, settings)

    assert len(list(wdsproc.load(out))) == 1
    assert cli("status", out).status == 0
    assert cli("export", out, "-o", tmp_path / "export", "--format", "npy").status == 0
    assert cli("report", out, "-o", tmp_path / "report.html").status == 0
    assert cli("listen", out, "a", "-o", tmp_path / "sounds").status == 0

    report = wdsproc.verify(out)
    assert not report.errors
    assert report.streams["xcodec2"].frames > 0
    assert report.streams["xcodec2"].share < 0.999
    assert report.exit_code == 1
