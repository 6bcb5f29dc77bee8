"""The formats for language models and their trainers, packing, and `--holdout`."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

import wdsproc
from devkit.folders import write_folder
from devkit.shards import audio
from tests.support.rows import SHARDS, llama, parquet_rows, small, small_parts, speech, spoken  # noqa: F401
from tests.support.sources import load_dataset
from wdsproc.folder import holdout


@pytest.fixture
def export(speech, small, tmp_path):
    def run(name, **options):
        options = {"template": "tts", "tokenizer": small} | options
        return wdsproc.export(speech, tmp_path / name, **options), tmp_path / name

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_datasets_loads_one_row_a_sample_in_order(export, small_parts):
    _, out = export("out")
    dataset = load_dataset(out)
    assert dataset.num_rows == {"train": 120, "test": 5} and len(list(out.glob("data/train-*"))) == 6
    assert dataset["train"].column_names == ["id", "input_ids", "labels", "attention_mask"]
    assert list(dataset["train"]["id"]) == [f"u{n}" for n in range(120)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("wide", "pack"), [(False, False), (True, False), (False, True)])
def test_megatron_opens_its_files(export, llama, small_parts, wide, pack):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    options = {"tokenizer": llama} if wide else {}
    alone = {row["id"]: row["input_ids"] for row in parquet_rows(export("parquet", **options)[1])}
    _, out = export("out", format="megatron", pack=pack, length=512, **options)
    dataset = IndexedDataset(str(out / "train"))
    assert dataset[0].dtype == (np.int32 if wide else np.uint16)
    names_by_row = [line["id"] for line in lines(out / "train_samples.jsonl")]
    assert sorted(sum(names_by_row, [])) == sorted(alone) and (pack or len(names_by_row) == len(alone))
    eos = 128009 if wide else 257
    wanted = [[each for name in names for each in (*alone[name], eos)] for names in names_by_row]
    assert [dataset[n].tolist() for n in range(len(dataset))] == wanted and max(map(len, wanted)) <= 512
    assert dataset.document_indices.tolist() == list(range(len(wanted) + 1))
    assert len(IndexedDataset(str(out / "test"))) > 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("template", "codec"), [("tts", "mimi"), ("orpheus", "snac")])
def test_megatrons_gpt_dataset_finds_each_sample_as_a_document(llama, tmp_path, template, codec):
    """Orpheus's rows have the tokenizer's end token between their text and their audio."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokens, out = write_folder(tmp_path / "tokens", codec, {"0": spoken(codec, 12)}), tmp_path / "out"
    wdsproc.export(tokens, out, format="megatron", template=template, tokenizer=llama)
    saved = wdsproc.Template.open(out).tokenizer
    assert saved.eos_token_id == json.loads((out / "template.json").read_text())["eod_id"]
    tokenizer = SimpleNamespace(eod=saved.eos_token_id, vocab_size=len(saved), unique_identifiers={})
    resets = {"reset_position_ids": True, "reset_attention_mask": True, "eod_mask_loss": True}
    config = GPTDatasetConfig(random_seed=0, sequence_length=512, tokenizer=tokenizer, **resets)
    indexed = IndexedDataset(str(out / "train"))
    item = GPTDataset(indexed, str(out / "train"), np.arange(12, dtype=np.int32), None, Split.train, config)[
        0
    ]
    starts = np.flatnonzero(item["position_ids"] == 0)
    _, *whole_documents, _ = np.split(item["tokens"].numpy(), starts[1:])  # It may begin and end inside one.
    rows = [indexed[n].tolist() for n in range(12)]
    assert len(whole_documents) > 1 and all(document.tolist() in rows for document in whole_documents)


def test_megatron_refuses_rows_that_no_token_can_end(speech, tmp_path):
    (tmp_path / "bare.yaml").write_text("row: [audio]")
    with pytest.raises(wdsproc.UsageError, match="Megatron needs a token that ends each document"):
        wdsproc.export(speech, tmp_path / "out", format="megatron", template=tmp_path / "bare.yaml")


def test_packed_rows_are_full_and_keep_each_samples_bounds(export):
    alone = {row["id"]: row["input_ids"] for row in parquet_rows(export("alone")[1])}
    result, out = export("packed", pack=True, length=512, split="train")
    rows = parquet_rows(out)
    assert result["filled"] == sum(sum(row["seq_lengths"]) for row in rows) / len(rows) / 512 >= 0.98
    assert sorted(name for row in rows for name in row["id"]) == sorted(alone)
    for row in rows:
        ids, sizes = (
            [each for name in row["id"] for each in alone[name]],
            [len(alone[name]) for name in row["id"]],
        )
        spare = 512 - len(ids)
        labels = [each for name in row["id"] for each in (-100, *alone[name][1:])]
        assert (row["input_ids"], row["labels"]) == (ids + [262] * spare, labels + [-100] * spare)
        assert row["seq_lengths"] == sizes and "attention_mask" not in row
        assert row["position_ids"] == [n for size in sizes for n in range(size)] + [0] * spare
    _, out = export("memmap", format="memmap", pack=True, length=512, split="train")
    assert np.fromfile(out / "train_input_ids.memmap", "<i4").reshape(-1, 512).tolist() == [
        r["input_ids"] for r in rows
    ]
    assert [line["seq_lengths"] for line in lines(out / "train_samples.jsonl")] == [
        r["seq_lengths"] for r in rows
    ]


def test_the_table_for_neutts_has_only_text_that_its_trainer_keeps(tmp_path):
    stored = [
        "Hello, café?",
        None,
        "HE HOPED THERE WOULD BE STEW",
        "Room 7.",
        "The BBC said.",
        "In the U.S.",
        "$",
    ]
    samples = [
        (key, {"text": text}, codes)
        for (key, _, codes), text in zip(spoken("neucodec", 7), stored, strict=True)
    ]
    tokens = write_folder(tmp_path / "tokens", "neucodec", {"0": samples})
    result = wdsproc.export(tokens, tmp_path / "out", format="neutts")
    assert result["left_out"] == {"no_text": 1, "dropped_text": 4}
    assert load_dataset(tmp_path / "out")["train"].to_list() == [
        {"__key__": "u0", "text": "Hello, café?", "codes": samples[0][2][0].tolist()},
        {"__key__": "u2", "text": "He hoped there would be stew.", "codes": samples[2][2][0].tolist()},
    ]


@pytest.mark.parametrize("shard_of_second", ["0", "1"])
def test_qwen3_tts_refuses_references_that_its_trainer_cannot_batch(tmp_path, small_parts, shard_of_second):
    shards = {}
    for shard, (key, about, codes) in zip(("0", shard_of_second), spoken("qwen3tts", 2), strict=True):
        (tmp_path / f"{key}.flac").write_bytes(audio(0.5, rate=24000))
        shards.setdefault(shard, []).append(
            (key, about | {"ref_audio": str(tmp_path / f"{key}.flac")}, codes)
        )
    tokens = write_folder(tmp_path / "tokens", "qwen3tts", shards)
    assert wdsproc.export(tokens, tmp_path / "same", format="qwen3tts", workers=0)["samples"] == 2
    (tmp_path / "u1.flac").write_bytes(audio(0.6, rate=24000))
    with pytest.raises(wdsproc.UsageError, match=r"different lengths, such as .*u0\.flac and .*u1\.flac"):
        wdsproc.export(tokens, tmp_path / "out", format="qwen3tts", workers=0)


def test_the_lines_for_qwen3_tts(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = write_folder(tmp_path / "tokens", "qwen3tts", {"0": (samples := spoken("qwen3tts", 2))})
    command = ["export", tokens, "-o", "out", "--format", "qwen3tts"]
    assert "--ref-audio" in cli(*command).err
    (voice := tmp_path / "voice.flac").write_bytes(audio())
    assert "is at 16000 Hz" in cli(*command, "--ref-audio", "voice.flac").err
    voice.write_bytes(audio(rate=24000))
    assert cli(*command, "--ref-audio", "voice.flac").status == 0
    assert lines(tmp_path / "out/train.jsonl") == [
        {"audio": key, "text": about["text"], "ref_audio": str(voice), "audio_codes": codes.T.tolist()}
        for key, about, codes in samples
    ]


@pytest.mark.parametrize(
    "options", [{}, {"template": None, "tokenizer": None, "format": "parquet"}, {"where": "speaker != 's0'"}]
)
def test_a_holdout_shares_no_speaker_with_training(export, small_parts, options):
    result, out = export("out", holdout="speaker=0.3", **options)
    speaker = {key: about["speaker"] for samples in SHARDS.values() for key, about, _ in samples}
    train, held = (
        {speaker[row["id"]] for row in parquet_rows(out, split)} for split in ("train", "validation")
    )
    filtered = {"s0"} if "where" in options else set()
    assert held == {"s0", "s4"} - filtered and train == {"s1", "s2", "s3", "s5", "s6"}
    assert result["samples"] + result["filtered"] == 125


def test_held_out_npy_files_lie_apart(speech, tmp_path):
    held = wdsproc.export(speech, tmp_path, format="npy", holdout="speaker=0.14")["splits"]["validation"]
    counts = [len(list(tmp_path.glob(f"{folder}*.npy"))) for folder in ("", "validation/", "test/")]
    assert counts == [103, held, 5] and held == 17


def test_an_earlier_exports_split_and_tokenizer_are_removed(export):
    export("out", format="memmap", holdout="speaker=0.2")
    result, out = export("out", format="memmap", template="audio", tokenizer=None, overwrite=True)
    assert result["notes"] == ["removed 5 files of an earlier export"]
    assert not list(out.glob("val_*")) and not (out / "tokenizer").exists()
    assert wdsproc.Template.open(out).tokenizer is None


def test_groups_are_by_value_and_a_sample_without_one_stays(tmp_path, small):
    values = [7, "7", 7.0, " 7", 8, 8, 8, 8, 8, 8, None, ""]
    samples = [
        (key, about | {"speaker": None, "client_id": value}, codes)
        for (key, about, codes), value in zip(spoken("mimi", 12), values, strict=True)
    ]
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples})
    result = wdsproc.export(tokens, tmp_path / "out", template="audio", holdout="speaker=0.1")
    assert [row["id"] for row in parquet_rows(tmp_path / "out", "validation")] == ["u0", "u1", "u2", "u3"]
    assert "2 samples with no speaker stayed in training" in result["notes"]


def test_a_speaker_keeps_its_side_when_the_corpus_grows(tmp_path):
    held = []
    for size in (20, 60):
        tokens = write_folder(tmp_path / f"{size}", "mimi", {"0": spoken("mimi", size, speakers=size)})
        wdsproc.export(tokens, tmp_path / f"out{size}", format="npy", holdout="speaker=0.2", workers=0)
        held.append({int(path.stem[1:]) for path in tmp_path.glob(f"out{size}/validation/*.npy")})
    assert held[0] == {number for number in held[1] if number < 20}


def test_the_share_is_that_of_the_groups():
    positions = np.array([holdout.position_of(number) for number in range(20_000)])
    assert (positions < 0.25).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_an_empty_side_is_refused_with_a_share_that_would_do(cli, speech, tmp_path, share):
    words = "export", speech, "-o", tmp_path / "out", "--format=npy", "--json", "--holdout"
    refused = cli(*words, f"speaker={share}")
    assert refused.status == 2 and not (tmp_path / "out").exists()
    advised = re.search(r"(speaker=\S+) would fill", refused.err)[1]
    assert cli(*words, advised).json["splits"].keys() == {"train", "validation", "test"}


def test_a_side_that_the_format_empties_is_refused(tmp_path, small):
    samples = spoken("mimi", 2)
    samples[0][1]["text"] = ""
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples})
    with pytest.raises(wdsproc.UsageError, match="every sample that --holdout gives to validation"):
        wdsproc.export(tokens, tmp_path / "out", template="tts", tokenizer=small, holdout="speaker=0.3")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format megatron", "needs --template"),
        ("--format parquet --pack", "--pack needs --template"),
        ("--format npy --template tts", "--template does not apply to --format npy"),
        ("--template audio --codebook-first", "does not apply to --format parquet with a template"),
        ("--template tts", "needs --tokenizer"),
        ("--template tts --tokenizer .", "--tokenizer . has no vocabulary"),
        ("--template speak", "no file, and none of"),
        ("--template audio --pack", "--pack needs --length"),
        ("--template audio --length 0", "--length must be"),
        ("--format neutts", "needs the codes of neucodec, and does not fit mimi"),
        ("--format npy --holdout speaker", "as speaker=0.01"),
        ("--format npy --holdout speaker=5", "between 0 and 1"),
        ("--format npy --holdout age=0.1", "have no age"),
        ("--format npy --holdout speaker=0.1 --split test", "only test is exported"),
        ("", "--format must be one of"),
    ],
)
def test_a_wrong_call_is_refused(cli, speech, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    result = cli("export", speech, "-o", tmp_path / "out", *flags.split())
    assert result.status == 2 and cause in result.err and not list(tmp_path.iterdir())
