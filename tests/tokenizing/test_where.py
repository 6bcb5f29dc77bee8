"""One condition chooses the same samples in `tokenize`, `export` and `load`, and the report suggests some."""

import json

import numpy as np
import pytest

import wdsproc
from devkit.shards import receipt, write_tar
from devkit.toy import TOY
from tests.support.corpora import noise, saved
from tests.support.tokens import make_tokens, stored

WAVES = {
    "plain": noise(0),
    "long": noise(1, 0.4),
    "silent": noise(2) * 0,
    "clipped": (noise(3) * 8.0).clip(-32768, 32767).astype(np.int16),
    "wordy": noise(4),
    "english": noise(5),
    "copy": noise(6),
}


def members(waves, field="json"):
    made = {}
    for key, wave in waves.items():
        about = {"text": "ab" * (40 if key == "wordy" else 1), "language": "en" if key == "english" else "es"}
        made |= {
            f"{key}.flac": saved(wave),
            f"{key}.{field}": json.dumps(about | {"speaker": key[0]}).encode(),
        }
    return made


@pytest.fixture(scope="module", params=["json", "metadata.json"])
def folder(request, tmp_path_factory):
    shards = {"train/0": members(WAVES, request.param), "test/0": members({"held": noise(6)}, request.param)}
    return make_tokens(tmp_path_factory.mktemp("where"), shards).parent


@pytest.mark.parametrize(
    ("where", "gone"),
    [
        ('language == "es" and rms_db > -60', {"english", "silent"}),
        ("seconds < 0.3 or speaker == 'x'", {"long"}),
        ("clipped < 0.01 and -20 < peak_db", {"clipped", "silent"}),
        ("chars_per_second < 100", {"wordy"}),
    ],
)
def test_all_three_keep_the_same(cli, folder, tmp_path, where, gone):
    kept = {*WAVES, "held"} - gone
    result = cli("tokenize", folder / "in", "-o", tmp_path / "t", "--codec", TOY, "--where", where, "--json")
    assert result.json["samples"] == {"read": 8, "written": len(kept), "filtered": len(gone), "rejected": 0}
    assert stored(tmp_path / "t").keys() == kept and not result.json["notes"]
    assert {each["key"] for each in receipt(tmp_path / "t", "train/0")["problems"]} == gone
    assert {sample["__key__"] for sample in wdsproc.load(folder / "out", split=None, where=where)} == kept
    made = cli(
        "export", folder / "out", "-o", tmp_path / "e", "--format=npy", "--where", where, "--json"
    ).json
    assert {path.stem for path in tmp_path.glob("e/**/semantic/*")} == kept and made["filtered"] == len(gone)


def test_what_metadata_decides_is_never_decoded(tmp_path):
    shard = members({"plain": noise(0), "english": noise(1)}) | {"english.flac": b"no sound at all"}
    where = wdsproc.Selection(where="language == 'es' and rms_db > -60")
    counts = receipt(make_tokens(tmp_path, {"0": shard}, selection=where), "0")["counts"]
    assert counts == {"read": 2, "written": 1, "filtered": 1, "rejected": 0}


def described(**documents):
    """Return the members of one sample for each JSON, by its key."""
    made = {}
    for number, (key, document) in enumerate(documents.items()):
        made[f"{key}.flac"] = saved(noise(number))
        made[f"{key}.json"] = json.dumps(document).encode()
    return made


@pytest.mark.parametrize("where", ["langauge == 'es'", "langauge == 'es' or speaker == 'p'", "not langauge"])
def test_a_field_that_no_sample_has_is_refused_before_anything_is_written(cli, folder, tmp_path, where):
    said = "has the field langauge"
    tokenized = cli("tokenize", folder / "in", "-o", tmp_path / "t", "--codec", TOY, "--where", where)
    exported = cli("export", folder / "out", "-o", tmp_path / "e", "--format=npy", "--where", where)
    assert (tokenized.status, exported.status) == (2, 2)
    assert said in tokenized.err and said in exported.err
    assert not list(tmp_path.glob("[te]/**/*.json"))
    with pytest.raises(wdsproc.UsageError, match=said):
        wdsproc.load(folder / "out", where=where)


def test_a_stream_that_proves_to_lack_the_field_leaves_the_folder_free(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("wdsproc.tokenizing.conditions.can_reread", lambda source: False)
    shard = write_tar(tmp_path / "in/0.tar", described(a={"lang": "es"}))
    words = "tokenize", shard, "--codec", TOY, "--where"
    refused = cli(*words, "lnag == 'es'", "-o", tmp_path / "t")
    assert refused.status == 2 and "has the field lnag" in refused.err
    assert cli(*words, "lang == 'es'", "-o", tmp_path / "t").status == 0
    assert stored(tmp_path / "t").keys() == {"a"}
    assert cli(*words, "not lnag == 'es'", "-o", tmp_path / "kept").status == 2
    assert stored(tmp_path / "kept").keys() == {"a"}


def test_a_field_that_only_some_shards_splits_or_folders_lack_is_legal(tmp_path):
    shards = {f"train/{n}": described(**{f"a{n}": {}}) for n in range(3)}
    shards["test/0"] = described(b={"noisy": False}, c={"noisy": True})
    where = "not noisy"
    tokens = make_tokens(tmp_path, shards, selection=wdsproc.Selection(where=where))
    assert stored(tokens).keys() == {"a0", "a1", "a2", "b"}
    assert wdsproc.export(tokens, tmp_path / "e", format="npy", split="train", where=where)["samples"] == 3
    other = make_tokens(tmp_path / "other", {"0": described(d={})})
    assert len(wdsproc.load([other, tokens], where=where)) == 4


def test_the_field_may_come_from_a_table(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("key;dnsmos\na;3,5\nb;2,5\nc;4\n")
    shards = {"0": described(a={}, b={}, c={})}
    tokens = make_tokens(tmp_path, shards, selection=wdsproc.Selection(where="dnsmos > 3"), metadata=table)
    assert stored(tokens).keys() == {"a", "c"}
    assert [each["__key__"] for each in wdsproc.load(tokens, where="dnsmos < 3.6")] == ["a"]


def test_text_that_is_no_sure_number_is_never_filtered(tmp_path):
    shards = {"0": described(a={"score": 4}, b={"score": "1,234"}, c={"score": "n/a"})}
    chosen = make_tokens(tmp_path / "chosen", shards, selection=wdsproc.Selection(where="score > 3"))
    assert receipt(chosen, "0")["counts"] == {"read": 3, "written": 1, "filtered": 0, "rejected": 2}
    tokens = make_tokens(tmp_path, shards)
    with pytest.raises(wdsproc.UsageError, match="b in .*'1,234' may mean 1.234 or 1234"):
        wdsproc.export(tokens, tmp_path / "e", format="npy", where="score > 3")
    with pytest.raises(wdsproc.UsageError, match="'n/a' is no number"):
        wdsproc.load(tokens, where="score != '1,234' and score > 3")
    assert len(wdsproc.load(tokens, where="score not in ['1,234', 'n/a'] and score > 3")) == 1


def test_a_condition_that_can_judge_no_sample_leaves_the_folder_free(cli, tmp_path):
    shard = write_tar(tmp_path / "in/0.tar", described(a={"speaker_id": "p225"}))
    words = "tokenize", shard, "-o", tmp_path / "t", "--codec", TOY, "--where"
    refused = cli(*words, "speaker == 225")
    assert refused.status == 2 and "'p225' is no number" in refused.err
    assert cli(*words, "speaker == 'p225'").status == 0
    assert stored(tmp_path / "t").keys() == {"a"}


def test_another_condition_is_another_recipe(cli, tmp_path):
    words = "tokenize", write_tar(tmp_path / "in/0.tar", members(WAVES)), "-o", tmp_path / "t", "--codec", TOY
    assert [cli(*words, "--where", f"seconds > {n}").status for n in (0, 0, 1)] == [0, 0, 2]


def test_each_finding_of_the_report_comes_with_the_condition_that_removes_it(folder, tmp_path):
    made, removed = wdsproc.report(folder / "out", tmp_path / "page.html"), {}
    for finding in (each for each in made["findings"] if "where" in each):
        kept = {
            sample["__key__"] for sample in wdsproc.load(folder / "out", split=None, where=finding["where"])
        }
        (key,) = {*WAVES, "held"} - kept
        removed[key] = finding["text"]
        assert f">{key}<" in (tmp_path / "page.html").read_text()
    assert (
        removed.keys() == {"copy", "silent", "clipped", "wordy"}
        and "1 of them across splits" in removed["copy"]
    )
    assert made["hours"]["language"] == pytest.approx({"es": 1.6 / 3600, "en": 0.2 / 3600})
    assert made["hours"]["speaker"]["c"] == pytest.approx(0.4 / 3600)


def test_the_sample_s_own_json_has_its_own_columns(folder, tmp_path):
    import pyarrow.parquet

    wdsproc.export(folder / "out", tmp_path, format="parquet", where="language == 'en'")
    assert pyarrow.parquet.read_table(tmp_path / "data")["speaker"].to_pylist() == ["e"]
