"""Rows of several samples, by `--prompt-from` and `--turns-of`, in the export and in the reader."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import pickle
import shutil

import numpy as np
import pytest
from torch.utils.data import DataLoader

import wdsproc
from devkit.folders import write_folder
from tests.support.rows import parquet_rows, small, small_parts, spoken  # noqa: F401
from tests.support.tokens import clip, make_tokens
from wdsproc.storage.scratch import get_cache_folder

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*is read without")
PAIRS = {"prompt_from": "speaker"}
TURNS = {"turns_of": "call"}


def make_calls():
    """Return 60 turns of 5 calls among 20 speakers, in no order. Few share a speaker within a shard."""
    samples = spoken("mimi", 60, speakers=20)
    for number, (_, metadata, _) in enumerate(samples):
        metadata |= {"call": number % 5, "start": str(97 * number % 60 * 2.5)}  # A table's cells are text.
    samples[7][1]["speaker"] = "alone"
    del samples[8][1]["text"], samples[9][1]["call"]
    return [samples[number] for number in np.random.default_rng(0).permutation(60)]


SAMPLES = make_calls()
SHARDS = {f"train/{n}": SAMPLES[10 * n : 10 * n + 10] for n in range(5)} | {"test/0": SAMPLES[50:]}
METADATA = {key: metadata for key, metadata, _ in SAMPLES}
SPLITS = {key: name.partition("/")[0] for name in SHARDS for key, _, _ in SHARDS[name]}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("calls") / "tokens", "mimi", SHARDS)


@pytest.fixture
def export(calls, small, tmp_path):
    """Export with these options, and return the result and the rows of each split."""

    def run(tokens=calls, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        result = wdsproc.export(tokens, tmp_path / "out", template="tts", tokenizer=small, **options)
        return result, {split: parquet_rows(tmp_path / "out", split) for split in result["splits"]}

    return run


def assert_made_of_its_samples(row, export_alone):
    alone = {each["id"]: each["input_ids"] for rows in export_alone.values() for each in rows}
    context = [token for key in row["context"] for token in alone[key]]
    trained = [token for key in row["samples"] for token in alone[key]]
    assert row["input_ids"] == context + trained
    assert row["labels"] == [-100] * len(context) + trained


def test_each_sample_follows_another_of_its_speaker_and_split(export, small_parts, tmp_path):
    _, alone = export()
    result, splits = export(**PAIRS)
    for split, rows in splits.items():
        for row in rows:
            (prompt,) = row["context"]
            assert row["samples"] == [row["id"]] != [prompt]
            assert METADATA[prompt]["speaker"] == METADATA[row["id"]]["speaker"]
            assert SPLITS[prompt] == SPLITS[row["id"]] == split
            assert_made_of_its_samples(row, alone)

    usable = [key for key in METADATA if key != "u8"]
    voices = [(SPLITS[key], METADATA[key]["speaker"]) for key in usable]
    lonely = {key for key, voice in zip(usable, voices, strict=True) if voices.count(voice) == 1}
    assert sorted(row["id"] for rows in splits.values() for row in rows) == sorted(set(usable) - lonely)
    lines = map(json.loads, (tmp_path / "out/left_out.jsonl").read_text().splitlines())
    assert {line["key"]: line["reason"] for line in lines} == dict.fromkeys(lonely, "no_prompt") | {
        "u8": "no_text"
    }
    assert "u7" in lonely and result["samples"] + sum(result["left_out"].values()) == 60


def test_a_prompt_is_chosen_so_that_the_row_fits(export, tmp_path):
    frames = {"short": 1, "a": 20, "b": 20, "c": 20, "huge": 25}
    samples = [(key, {"text": "x", "speaker": 1}, np.zeros((8, n), np.int16)) for key, n in frames.items()]
    result, splits = export(write_folder(tmp_path / "sizes", "mimi", {"0": samples}), length=210, **PAIRS)
    assert [row["context"] for row in splits["train"] if row["id"] != "short"] == [["short"]] * 3
    assert result["left_out"] == {"too_long": 1} and len(splits["train"]) == 4


def test_a_copy_of_the_same_sound_is_no_prompt(tmp_path):
    members = {}
    for key, frames in {"a": 5, "copy": 5, "b": 6}.items():
        members |= {f"{key}.wav": clip(frames), f"{key}.json": b'{"speaker": 1}'}
    rows = wdsproc.load(make_tokens(tmp_path, {"0": members}), template="audio", **PAIRS)
    prompts = {row["__key__"]: row["context"] for row in rows}
    assert prompts["a"] == prompts["copy"] == ["b"]


@pytest.mark.parametrize("length", [None, 400])
def test_turns_are_joined_in_time_order_and_each_bears_a_loss_once(export, small_parts, length):
    _, alone = export()
    result, splits = export(length=length, **TURNS)
    assert result["samples"] == 59 and result["left_out"] == {"no_text": 1}
    for split, rows in splits.items():
        for call in (*range(5), None):
            keys = [key for key in METADATA if (SPLITS[key], METADATA[key].get("call")) == (split, call)]
            wanted = sorted(set(keys) - {"u8"}, key=lambda key: float(METADATA[key]["start"]))
            own_rows = sorted(
                (row for row in rows if row["id"] in wanted), key=lambda row: wanted.index(row["id"])
            )
            assert [key for row in own_rows for key in row["samples"]] == wanted
            assert length or len(own_rows) == bool(wanted)
            for earlier, row in zip([None, *own_rows], own_rows, strict=False):
                assert row["context"] == (earlier["samples"][-1:] if earlier else [])
                assert len(row["input_ids"]) <= (length or 10_000)
                assert_made_of_its_samples(row, alone)
    assert not length or any(row["context"] for row in splits["train"])


@pytest.mark.parametrize("grouping", [PAIRS, TURNS], ids=["pairs", "turns"])
def test_no_row_has_samples_of_both_sides_of_a_holdout_or_a_filtered_one(export, grouping):
    _, splits = export(holdout="start=0.5", where="key != 'u20'", **grouping)
    keys = {
        split: {key for row in rows for key in row["samples"] + row["context"]}
        for split, rows in splits.items()
    }
    assert keys["validation"] and not keys["validation"] & keys["train"]
    assert "u20" not in set.union(*keys.values())


@pytest.mark.parametrize("grouping", [PAIRS, TURNS], ids=["pairs", "turns"])
@pytest.mark.parametrize("packing", [{}, {"length": 700, "pack": True}], ids=["alone", "packed"])
def test_the_reader_gives_the_exports_rows_at_any_world_size(export, calls, small, grouping, packing):
    options = grouping | packing | {"holdout": "speaker=0.2"}
    _, splits = export(workers=2, **options)
    assert export(workers=0, **options)[1] == splits

    def describe(row):
        return [list(map(int, row[name])) for name in ("input_ids", "labels")], row["samples"], row["context"]

    for split in ("train", "validation"):
        readers = [
            wdsproc.load(
                calls, template="tts", tokenizer=small, split=split, rank=rank, world_size=2, **options
            )
            for rank in range(2)
        ]
        rows = [row for reader in readers for row in reader]
        assert sorted(map(describe, rows)) == sorted(map(describe, splits[split]))


def test_a_part_holds_no_more_for_having_few_but_long_conversations(export, tmp_path, monkeypatch):
    shards = {str(n): spoken("mimi", 20, 20 * n) for n in range(4)}
    for name, samples in shards.items():
        for _, metadata, _ in samples:
            metadata["call"] = name
    tokens = write_folder(tmp_path / "long", "mimi", shards)
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", (tokens / "0.tar").stat().st_size // 2)
    export(tokens, **TURNS)
    assert len(list((tmp_path / "out/data").iterdir())) == 4


def test_a_packed_row_has_no_loss_on_any_context(export):
    _, splits = export(length=700, pack=True, **PAIRS)
    _, unpacked = export(length=700, **PAIRS)
    labels = {row["id"]: row["labels"] for row in unpacked["train"]}
    for row in splits["train"]:
        wanted = [label for key in row["id"] for label in labels[key]]
        assert row["labels"] == wanted + [-100] * (700 - len(wanted))


def test_a_reader_of_pairs_outlives_its_cache_and_resumes(calls, small):
    def load(**options):
        return wdsproc.load(calls, template="tts", tokenizer=small, batch_frames=900, **options)

    data = load(**PAIRS)
    whole = [batch["input_ids"].tolist() for batch in data]
    shutil.rmtree(get_cache_folder())
    loader = DataLoader(pickle.loads(pickle.dumps(data)), None, num_workers=2)
    assert [batch["input_ids"].tolist() for batch in loader] == whole
    again = load(**PAIRS)
    again.load_state_dict(data.state_dict(done=2))
    assert [batch["input_ids"].tolist() for batch in again] == whole[2:]
    with pytest.raises(wdsproc.UsageError, match="cannot resume"):
        load(prompt_from="call").load_state_dict(data.state_dict(done=2))


def test_speakers_of_two_folders_are_two_people(export, tmp_path):
    folders = [
        write_folder(tmp_path / str(first), "mimi", {"0": spoken("mimi", 3, first, speakers=1)})
        for first in (0, 100)
    ]
    _, splits = export(folders, mix=[2, 1], **PAIRS)
    assert [len(row["id"]) for row in splits["train"]] == [len(row["context"][0]) for row in splits["train"]]
    assert sorted(len(row["id"]) for row in splits["train"]) == [2, 2, 2, 2, 4, 4]


@pytest.mark.parametrize(
    ("turns", "order_or_cause"),
    [
        ({"c7-10": {}, "c7-9": {}, "c7-11": {}}, ["c7-9", "c7-10", "c7-11"]),
        ({"c7-10": {"start": 0}, "c7-9": {"start": 0}}, ["c7-9", "c7-10"]),
        ({"a": {"turn": 2, "start": 1}, "b": {"turn": "1", "start": 5}}, ["b", "a"]),
        ({"a": {"begin_time": "10,5"}, "b": {"begin_time": "9,5"}}, ["b", "a"]),
        ({"a-2": {"turn": 1}, "a-1": {"turn": 1}, "b": {"turn": 0}}, ["b", "a-1", "a-2"]),
        ({"mon": {"turn": 0}, "tue": {"turn": 0}, "wed": {"turn": 1}}, "the same `turn`"),
        ({"a": {"start": 2.0}, "b": {"start_time_ms": 500}}, "only one of them has a `start_time_ms`"),
        ({"f3a": {}, "b71": {}}, "no times"),
        ({"spk1-2": {}, "spk2-1": {}}, "no times"),
        ({"A-2": {"start": 0}, "B-1": {"start": 0}}, "no times"),
        ({"a": {"start": 1}, "b": {}}, "only one of them has a `start`"),
        ({"a": {"start": "soon"}}, "is no number"),
        ({"a": {"call": [1]}}, "a list or an object"),
        ({"a": {"call": None}}, "no sample of .* has the field"),
    ],
)
def test_turns_are_ordered_only_where_the_order_is_sure(tmp_path, turns, order_or_cause):
    samples = [(key, {"call": 7} | fields, np.zeros((8, 1), np.int16)) for key, fields in turns.items()]
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples})
    if isinstance(order_or_cause, list):
        assert [row["samples"] for row in wdsproc.load(tokens, template="audio", **TURNS)] == [order_or_cause]
        return
    with pytest.raises(wdsproc.UsageError, match=order_or_cause):
        wdsproc.export(tokens, tmp_path / "out", template="audio", **TURNS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("second_name", ["talk", "other"])
def test_the_pieces_of_two_recordings_are_never_shuffled_together(tmp_path, second_name):
    shards = {}
    for shard, name in enumerate(["talk", second_name]):
        pieces = [{"key": f"{shard}-{n}", "start": n / 5, "end": (n + 1) / 5} for n in range(2)]
        about = json.dumps({"wdsproc_pieces": pieces, "call": 1}).encode()
        shards[str(shard)] = {f"{name}.wav": clip(20 + shard), f"{name}.json": about}
    tokens = make_tokens(tmp_path, shards)
    with pytest.raises(wdsproc.UsageError, match="one name|different recordings"):
        wdsproc.load(tokens, template="audio", **TURNS)
    if second_name == "other":
        rows = wdsproc.load(tokens, template="audio", turns_of="recording", shuffle=False)
        assert [row["samples"] for row in rows] == [["0-0", "0-1"], ["1-0", "1-1"]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--template", "audio", "--turns-of", "call"], "give only one"),
        (["--template", "audio", "--format", "megatron"], "whose labels keep the loss off"),
        (["--format", "parquet"], "needs --template"),
    ],
)
def test_pairs_that_a_format_cannot_hold_are_refused(cli, calls, tmp_path, flags, said):
    result = cli("export", calls, "-o", tmp_path / "out", "--prompt-from", "speaker", *flags)
    assert result.status == 2 and said in result.err
