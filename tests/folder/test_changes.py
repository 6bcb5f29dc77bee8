"""A source that has changed is done again, even where its size has not."""

import json
import os
import shutil

import pytest

import wdsproc
from devkit.s3 import s3  # noqa: F401
from devkit.shards import audio, tar_bytes, write_tar
from devkit.toy import TOY
from tests.support.sources import write_files

WAV = audio(0.05, format="WAV")


def members(text):
    return {"a.wav": WAV, "a.txt": text.encode()}


def again(shards, out, **run):
    """How many shards were made, and the captions that are then in the folder."""
    made = wdsproc.tokenize(shards, out, TOY, run=wdsproc.RunSettings(workers=0, **run)).run["shards"]
    return made, [sample["text"] for sample in wdsproc.load(out, shuffle=False)]


def test_a_corrected_transcript_goes_through_pack_and_tokenize(tmp_path, notices):
    source, packed = write_files(tmp_path / "in", {"a.wav": WAV, "b.wav": WAV}), tmp_path / "packed"
    for first, made in (("teh", 2), ("the", 1), ("the", 0)):
        write_files(source, {"metadata.csv": f"file_name,text\na.wav,{first}\nb.wav,end\n"})
        wdsproc.pack(source, packed, shard_samples=1)
        assert again(packed, tmp_path / "out") == (made, [first, "end"])
    assert not notices()  # the receipts told, so no source was read to find out


def forget_hashes(out):
    """Make the receipts as release 1 wrote them, without the source's hash and stamp."""
    for path in out.glob("__wdsproc__/receipts/*"):
        receipt = json.loads(path.read_text())
        del receipt["source"]["xxh3"], receipt["source"]["stamp"]
        path.write_text(json.dumps(receipt))
    (out / "__wdsproc__/summary.json").unlink(missing_ok=True)


@pytest.mark.parametrize(("text", "made"), [("the", 1), ("teh", 0)])
def test_a_newer_file_is_looked_at_where_the_receipt_has_no_hash(text, made, tmp_path):
    shard = write_tar(tmp_path / "in/0.tar", members("teh"))
    again(shard, tmp_path / "out")
    forget_hashes(tmp_path / "out")
    assert again(shard, tmp_path / "out") == (0, ["teh"])
    write_tar(shard, members(text))
    assert [again(shard, tmp_path / "out") for _ in range(2)] == [(made, [text]), (0, [text])]


def test_a_plain_tar_with_its_old_size_and_time_is_done_again(tmp_path):
    shard = write_tar(tmp_path / "in/0.tar", members("teh"))
    assert again(shard, tmp_path / "out") == (1, ["teh"])
    old = shard.stat()
    os.utime(write_tar(shard, members("the")), ns=(old.st_atime_ns, old.st_mtime_ns))
    assert shard.stat().st_size == old.st_size and again(shard, tmp_path / "out") == (1, ["the"])


def test_a_mirror_is_read_once_and_not_done_again(tmp_path, notices):
    again(write_tar(tmp_path / "in/0.tar", members("the")), tmp_path / "out")
    mirror = shutil.copytree(tmp_path / "in", tmp_path / "mirror")
    for _ in range(2):
        assert again(mirror, tmp_path / "out", root=str(mirror)) == (0, ["the"])
    assert len(notices()) == 1 and "reading 1 source" in notices()[0]


def test_an_object_on_s3_is_done_again(s3, tmp_path):  # noqa: F811
    for text in ("teh", "the"):
        s3.put("in/0.tar", tar_bytes(members(text)))
        assert again(s3 / "in/0.tar", tmp_path / "out") == (1, [text])


def test_of_a_command_it_says_that_it_cannot_tell(tmp_path, notices):
    command = f"pipe:cat {write_tar(tmp_path / 'in/0.tar', members('the'))}"
    assert [again(command, tmp_path / "out")[0] for _ in range(2)] == [1, 0]
    assert "cannot tell whether" in notices()[0] and "--redo all" in notices()[0]


def test_another_command_under_the_same_name_is_run_and_compared(tmp_path):
    for folder, text, made in (("a", "teh", 1), ("b", "teh", 0), ("c", "the", 1)):
        command = f"pipe:cat {write_tar(tmp_path / folder / '0.tar', members(text))}"
        assert again(command, tmp_path / "out", root=str(tmp_path / folder)) == (made, [text])


def test_a_shard_that_pack_has_removed_goes_from_the_tokens_only_with_consent(tmp_path):
    files = {"a.wav": WAV, "a.txt": "a", "b.wav": audio(0.05, 1, format="WAV"), "b.txt": "b"}
    source, packed = write_files(tmp_path / "in", files), tmp_path / "p"
    wdsproc.pack(source, packed, shard_samples=1)
    assert again(packed, tmp_path / "out") == (2, ["a", "b"])
    (source / "a.wav").unlink()
    wdsproc.pack(source, packed, shard_samples=1, run=wdsproc.RunSettings(redo="changed"))
    with pytest.raises(wdsproc.UsageError, match=r"000000.tar: 1 sample \(a\) would go: `pack` has removed"):
        again(packed, tmp_path / "out")
    assert again(packed, tmp_path / "out", redo="changed") == (0, ["b"])
    assert wdsproc.status(tmp_path / "out").shards["total"] == len(list(tmp_path.glob("out/*.tar"))) == 1


def test_tokens_outlive_a_source_that_the_user_has_deleted(tmp_path, notices):
    wdsproc.pack(write_files(tmp_path / "in", {"a.wav": WAV, "b.wav": WAV}), tmp_path / "p", shard_samples=1)
    again(tmp_path / "p", tmp_path / "out")
    (tmp_path / "p/000000.tar").unlink()
    assert again(tmp_path / "p", tmp_path / "out") == (0, ["", ""]) and not notices()


def test_tokens_outlive_a_tar_that_the_user_put_among_packs_and_deleted(tmp_path, notices):
    wdsproc.pack(write_files(tmp_path / "in", {"a.wav": WAV}), tmp_path / "p")
    write_tar(tmp_path / "p/mine.tar", {"b.wav": WAV})
    again(tmp_path / "p", tmp_path / "out")
    (tmp_path / "p/mine.tar").unlink()
    assert again(tmp_path / "p", tmp_path / "out") == (0, ["", ""]) and not notices()
