"""The summary says what became of captions, and of text that was not UTF-8."""

import json

import pytest

import wdsproc
from devkit.shards import audio, receipt, write_tar
from devkit.toy import TOY

CLIP = audio(0.05)


@pytest.fixture
def tokenize(cli, tmp_path):
    def call(members, *flags):
        sounds = {f"{name.partition('.')[0]}.flac": CLIP for name in members}
        shard = write_tar(tmp_path / "0.tar", dict(sorted((members | sounds).items())))
        return cli("tokenize", shard, "-o", tmp_path / "out", "--codec", TOY, "--workers=0", "--json", *flags)

    return call


@pytest.mark.parametrize(("flags", "without", "cut"), [((), 1, 1), (("--caption-fields", "txet"), 3, 0)])
def test_missing_and_cut_captions_are_counted(cli, tokenize, tmp_path, flags, without, cut):
    members = {"a.txt": b"word " * 75, "b.txt": b"word " * 76, "c.json": b'{"text": NaN}'}
    result = tokenize(members, *flags)
    assert result.json["text"] == {"without_caption": without, "captions_cut": cut}
    for said in (result.err, cli("status", tmp_path / "out").err):
        assert f"{without} sample" in said and "with no caption (see --caption-fields)" in said
        assert ("CLIP cut 1 caption" in said) == bool(cut)


def partly_in(encoding, text):
    document = json.dumps({"text": text}, ensure_ascii=False)
    return {"a.txt": text.encode(encoding), "b.json": document.encode(encoding), "c.txt": text.encode()}


def test_text_that_is_not_utf8_rejects_its_sample_and_names_the_flag(tokenize, tmp_path):
    result = tokenize(partly_in("cp1251", "привет, мир"))
    assert result.json["rejects"] == {"bad_text": 1, "bad_json": 1}
    details = [problem["detail"] for problem in receipt(tmp_path / "out", "0")["problems"]]
    assert details[0].startswith("a.txt: line 1 is not UTF-8") and details[1].startswith("b.json: line 1")
    assert all("--encoding" in detail for detail in details)
    assert [sample["text"] for sample in wdsproc.load(tmp_path / "out")] == ["привет, мир"]


@pytest.mark.parametrize(("text", "encoding"), [("привет, мир", "cp1251"), ("příliš žluté", "cp1250")])
def test_a_named_encoding_is_for_the_members_that_are_not_utf8(tokenize, tmp_path, text, encoding):
    result = tokenize(partly_in(encoding, text), "--encoding", encoding)
    assert result.status == 0 and "1 member valid as UTF-8" in result.err
    assert [sample["text"] for sample in wdsproc.load(tmp_path / "out")] == [text] * 3


@pytest.mark.parametrize("flags", [("--audio-fields", ""), ("--audio-fields", " ,"), ("--encoding", "hex")])
def test_a_wrong_choice_is_refused_before_any_work(tokenize, tmp_path, flags):
    result = tokenize({"a.txt": b"a"}, *flags)
    assert result.status == 2 and flags[0] in result.err and not (tmp_path / "out").exists()
