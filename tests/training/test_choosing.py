"""The reader's `holdout`, conditions on keys and captions, and what opening a second time costs."""

# ruff: noqa: F811 - fixtures are imported by name
import json

import pytest

import wdsproc
from devkit.folders import write_folder
from tests.support.rows import parquet_rows, small, speech, spoken  # noqa: F401
from tests.support.tokens import clip, make_tokens, stored
from wdsproc.folder.stored_shards import StoredShard


def keys(data):
    return sorted(sample["__key__"] for sample in data)


def test_a_holdout_has_the_sides_that_the_export_has(speech, tmp_path):
    wdsproc.export(speech, tmp_path, format="parquet", holdout="speaker=0.4")
    for split in ("train", "validation", "test"):
        wanted = sorted(row["id"] for row in parquet_rows(tmp_path, split))
        assert keys(wdsproc.load(speech, split=split, holdout="speaker=0.4")) == wanted != []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"holdout": "speaker=0.4", "split": None}, "must name one side"),
        ({"holdout": "speaker=0.0001"}, "would fill both sides"),
        ({"holdout": "spaeker=0.4"}, "no spaeker"),
        ({"holdout": "speaker"}, "a field and a share"),
        ({"where": ["speaker == 's1'"]}, "a condition or a function"),
        ({"metadata": []}, "names no table"),
        ({"metadata": 5}, "a path or a list of paths"),
        ({"weights": 2}, "one number above 0"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(speech, options, said):
    with pytest.raises(wdsproc.UsageError, match=said):
        wdsproc.load(speech, **options)


@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_a_folder_may_have_nothing_on_the_held_out_side(speech, tmp_path, weights):
    unnamed = [(key, {}, codes) for key, _, codes in spoken("mimi", 3, 1000)]
    folders = [write_folder(tmp_path / "unnamed", "mimi", {"0": unnamed}), speech]
    options = {"split": "validation", "holdout": "speaker=0.4"}
    batches = wdsproc.load(folders, weights=weights, batch_size=4, **options)
    assert sorted(key for batch in batches for key in batch["__key__"]) == keys(
        wdsproc.load(speech, **options)
    )


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ("'music' in key", ["music-1"]),
        ("__key__ not in ['talk-1', 'music-1']", ["talk-2", "tune"]),
        ("key == 'C'", ["tune"]),  # A field of the JSON keeps its name.
        ("'dog' in caption", ["talk-1", "talk-2"]),
        ("caption == ''", ["music-1", "tune"]),
        ("caption != '' and seconds > 0.11", ["talk-2"]),
    ],
)
def test_a_condition_sees_the_key_and_the_caption_in_every_command(tmp_path, where, wanted):
    members = {
        "talk-1.wav": clip(5),
        "talk-1.txt": b"A dog barks.",
        "talk-2.wav": clip(6),
        "talk-2.json": json.dumps({"text": ["", "The dog."]}).encode(),
        "music-1.wav": clip(7),
        "tune.wav": clip(8),
        "tune.json": b'{"key": "C"}',
    }
    tokens = make_tokens(tmp_path / "all", {"0": members})
    assert keys(wdsproc.load(tokens, where=where)) == wanted
    wdsproc.export(tokens, tmp_path / "out", format="parquet", where=where)
    assert sorted(row["id"] for row in parquet_rows(tmp_path / "out")) == wanted
    chosen = make_tokens(tmp_path / "some", {"0": members}, selection=wdsproc.Selection(where=where))
    assert sorted(stored(chosen)) == wanted


@pytest.mark.parametrize("kind", ["where", "holdout", "template", "pairs"])
def test_opening_again_reads_only_a_shard_whose_text_has_changed(small, tmp_path, monkeypatch, kind):
    tokens = write_folder(tmp_path / "tokens", "mimi", {str(n): spoken("mimi", 14, 14 * n) for n in range(6)})
    rows = {"template": "tts", "tokenizer": small}
    options = {
        "where": {"where": "'Say' in text"},
        "holdout": {"holdout": "speaker=0.4"},
        "template": rows,
        "pairs": rows | {"prompt_from": "speaker"},
    }[kind]
    read = []
    check = StoredShard.check
    monkeypatch.setattr(
        StoredShard, "check", lambda shard, *more: read.append(shard.url) or check(shard, *more)
    )

    length = len(wdsproc.load(tokens, **options))
    assert len(read) == 6
    read.clear()
    assert len(wdsproc.load(tokens, **options)) == length and not read

    (tmp_path / "fix.csv").write_text("key,text\nu30,Corrected.\n")
    corrected = wdsproc.load(tokens, metadata=tmp_path / "fix.csv", **options)
    assert set(read) == {f"{tokens}/2.tar"} and len(corrected) == length - (kind == "where")


def test_folders_and_tables_may_come_from_a_glob(speech, tmp_path):
    (tmp_path / "fix.csv").write_text("key,text\nu0,Corrected.\n")
    data = wdsproc.load(speech.parent.glob(speech.name), metadata=tmp_path.glob("*.csv"), shuffle=False)
    assert next(iter(data))["text"] == "Corrected."


def test_weights_do_not_resample_the_held_out_side(speech, tmp_path):
    folders = [speech, write_folder(tmp_path / "more", "mimi", {"0": spoken("mimi", 14, 1000)})]
    options = {"split": "validation", "holdout": "speaker=0.4"}
    assert keys(wdsproc.load(folders, weights=[1, 3], **options)) == keys(wdsproc.load(folders, **options))


def test_a_function_is_asked_anew_and_chooses_among_cached_rows(speech, small):
    for speaker in ("s1", "s2"):
        options = {"template": "tts", "tokenizer": small, "prompt_from": "speaker"}
        rows = wdsproc.load(speech, where=lambda metadata: metadata["speaker"] == speaker, **options)  # noqa: B023
        assert keys(rows) == keys(wdsproc.load(speech, where=f"speaker == '{speaker}'"))


def test_a_speaker_whom_a_table_writes_as_a_float_stays_on_one_side_of_a_holdout(tmp_path):
    samples = [(key, {"speaker": int(key[1:]) % 20}, codes) for key, _, codes in spoken("mimi", 40)]
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples})
    (tmp_path / "late.csv").write_text("key,speaker\n" + "".join(f"u{n},{n}.0\n" for n in range(20)))
    options = {"holdout": "speaker=0.5", "split": "validation"}
    assert keys(wdsproc.load(tokens, metadata=tmp_path / "late.csv", **options)) == keys(
        wdsproc.load(tokens, **options)
    )
