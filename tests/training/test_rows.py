"""The reader with a template, by itself and under the libraries that people train with."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import pickle
from itertools import islice

import accelerate
import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsproc
from devkit import forked
from devkit.folders import write_folder
from tests.support.rows import assert_as_if_alone, parquet_rows, small, small_parts, speech  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
each_way = pytest.mark.parametrize("options", [{}, {"length": 300, "pack": True}], ids=["alone", "packed"])


@pytest.fixture
def load(speech, small):
    return lambda **options: wdsproc.load(speech, template="tts", tokenizer=small, **options)


def ids(items):
    return [item["input_ids"].tolist() for item in items]


@each_way
@pytest.mark.parametrize("where", [None, "speaker != 's2'"])
def test_it_gives_the_exports_rows_each_once_on_any_ranks(
    load, speech, small, tmp_path, monkeypatch, options, where
):
    monkeypatch.setattr("wdsproc.folder.bundles.MAX_SHARDS", 2)
    wdsproc.export(speech, tmp_path, template="tts", tokenizer=small, where=where, **options)
    rows = parquet_rows(tmp_path)
    items = list(load(shuffle=False, where=where, **options))
    assert [item["__key__"] for item in items] == [row["id"] for row in rows]
    for name in rows[0].keys() - {"id"}:
        assert [torch.as_tensor(item[name]).tolist() for item in items] == [row[name] for row in rows]
    shares = [ids(load(rank=rank, world_size=3, where=where, **options)) for rank in range(3)]
    assert (
        sorted(sum(shares, [])) == sorted(ids(items)) != sum(shares, [])
        and np.ptp(list(map(len, shares))) <= 1
    )


@each_way
def test_it_resumes_from_a_saved_position(load, small_parts, options):
    data = load(batch_size=3, **options)
    data.set_epoch(2)
    whole = ids(data)
    assert ids(islice(DataLoader(data, None, num_workers=2), 4)) == whole[:4]
    state = json.loads(json.dumps(data.state_dict(done=4)))
    (again := load(batch_size=3, **options)).load_state_dict(state)
    assert ids(pickle.loads(pickle.dumps(again))) == ids(again) == whole[4:]
    with pytest.raises(wdsproc.UsageError, match="cannot resume"):
        load(batch_size=3, **options | {"length": 301}).load_state_dict(state)


@each_way
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_stateful_loader(load, options, workers):
    def loader():
        return StatefulDataLoader(data := load(**options), 2, num_workers=workers, collate_fn=data.collate)

    whole, first, second = ids(loader()), loader(), loader()
    assert ids(islice(first, 5)) == whole[:5]
    second.load_state_dict(first.state_dict())
    assert ids(second) == whole[5:]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_where_the_loader_makes_the_batches(load, workers):
    def loader(data):
        return DataLoader(data, 4, num_workers=workers, collate_fn=data.collate)

    whole, first, second = ids(loader(load())), load(), load()
    assert ids(islice(loader(first), 3)) == whole[:3]
    second.load_state_dict(first.state_dict(done=3))
    assert ids(loader(second)) == whole[3:]


def tiny_model(kind, vocab_size, positions):
    torch.manual_seed(0)
    if kind == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": positions}
        config = transformers.GPT2Config(vocab_size=vocab_size, **sizes)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=vocab_size, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_in_a_plain_loop_a_packed_sample_has_the_logits_that_it_has_alone(load, kind):
    data = load(length=600, pack=True)
    model = tiny_model(kind, data.template.vocab_size, positions=600)
    batch = next(iter(DataLoader(data, batch_size=2, collate_fn=data.collate)))
    logits = model(**{name: tensor.to("cpu") for name, tensor in batch.items()}).logits
    for row, row_logits in zip(islice(data, 2), logits, strict=True):
        assert_as_if_alone(model, row["input_ids"], row["seq_lengths"], row_logits)


def test_under_trainer_a_packed_sample_has_the_logits_that_it_has_alone(load, tmp_path):
    data = load(length=600, pack=True)
    model = tiny_model("llama", data.template.vocab_size, positions=600)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, per_device_train_batch_size=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, data_collator=data.collate)
    logits = model(**next(iter(trainer.get_train_dataloader()))).logits
    for row, row_logits in zip(islice(data, 2), logits, strict=True):
        assert_as_if_alone(model, row["input_ids"], row["seq_lengths"], row_logits)


@pytest.mark.parametrize("source", ["reader", "export", "streamed export"])
@pytest.mark.parametrize("prepared", [False, True])
def test_in_a_loop_of_ones_own_a_packed_sample_has_the_logits_that_it_has_alone(
    load, speech, small, tmp_path, source, prepared
):
    data = load(length=600, pack=True)
    model = tiny_model("llama", data.template.vocab_size, positions=600)
    collate = data.collate
    if source != "reader":
        wdsproc.export(speech, tmp_path / "rows", template="tts", tokenizer=small, length=600, pack=True)
        options = {"split": "train", "streaming": source != "export", "cache_dir": tmp_path / "cache"}
        data = datasets.load_dataset(str(tmp_path / "rows"), **options)
        collate = wdsproc.Template.open(tmp_path / "rows").collate
    loader = DataLoader(data, batch_size=2, collate_fn=collate)
    if prepared:
        loader = accelerate.Accelerator(cpu=True).prepare(loader)
    batch = next(iter(loader))
    logits = model(**{name: value.to("cpu") for name, value in batch.items()}).logits
    for row, row_logits in zip(islice(data, 2), logits, strict=True):
        assert_as_if_alone(model, torch.as_tensor(row["input_ids"]), row["seq_lengths"], row_logits)


def test_padding_stays_within_the_positions_of_the_longest_sample(load):
    data = load(length=1000, pack=True, where="text == 'Say 3, café.'")
    (row,) = data
    model = tiny_model("gpt2", data.template.vocab_size, positions=row["seq_lengths"][0])
    assert row["seq_lengths"][0] < 500 and model(**data.collate([row])).loss.isfinite()


def test_batches_are_padded_and_count_ids(load):
    alone = {item["__key__"]: item["input_ids"].tolist() for item in load()}
    for batch in load(batch_frames=600):
        assert batch["input_ids"].numel() <= 600 and batch["input_ids"].dtype == torch.int64
        for key, row, labels, mask in zip(
            *(batch[n] for n in ("__key__", "input_ids", "labels", "attention_mask")), strict=True
        ):
            own = alone.pop(key)
            spare = len(row) - len(own)
            assert (row.tolist(), labels.tolist(), int(mask.sum())) == (
                own + [262] * spare,
                own + [-100] * spare,
                len(own),
            )
    assert not alone


def test_opening_again_reads_no_shard(load, monkeypatch):
    count = len(load(length=300, pack=True))
    monkeypatch.delattr("wdsproc.sequences.id_rows.IdRowMaker._encode_samples")
    assert len(load(length=300, pack=True)) == count


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_with_epoch_gives_that_many_batches_whatever_the_workers(speech, workers):
    data = wdsproc.load(speech, batch_size=50)
    wanted = [batch["__key__"] for batch in islice(wdsproc.load(speech, batch_size=50).repeat(), 7)]
    loader = DataLoader(data.with_epoch(7), None, num_workers=workers)
    assert [batch["__key__"] for batch in loader] == wanted and len(loader) == 7


@pytest.mark.parametrize("options", [{"codebooks": [2]}, {"crop_frames": 5}, {"pack": True}, {"length": 2.5}])
def test_a_wrong_call_is_refused(load, speech, options):
    with pytest.raises(wdsproc.UsageError, match=next(iter(options))):
        load(**options)
    with pytest.raises(wdsproc.UsageError, match="need a template"):
        wdsproc.load(speech, length=5)


def test_trainer_accelerate_and_ddp_on_two_ranks_see_each_sample_once_an_epoch(small, tmp_path):
    samples = [(f"u{n}", {"text": chr(65 + n)}, np.zeros((8, 1 + n % 5), np.int16)) for n in range(20)]
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples[:13], "1": samples[13:]})
    flags = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{forked.LOOPBACK}:0"]
    command = [
        "--local-addr",
        forked.LOOPBACK,
        *flags,
        "-m",
        "tests.support.trainers",
        tokens,
        small,
        tmp_path,
    ]
    job = forked.Job(command, {"GLOO_SOCKET_IFNAME": "lo"}, forked.torchrun)
    assert job.wait() == 0, job.err[-3000:]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for seen in ranks:
        assert seen.pop("trainer, resumed") == seen["trainer"][14:] and "leave out rank" in seen.pop(
            "refused"
        )
        assert seen.pop("from the second epoch") == seen["accelerate"][10:] and seen.pop("afterwards") == 10
        assert "skip_first_batches" in seen.pop("state")
    assert len(ranks[0]) == 9
    for name in ranks[0]:
        epochs = [
            [each for seen in ranks for each in seen[name][part]] for part in (slice(10), slice(10, None))
        ]
        assert [(len(epoch), len(set(epoch))) for epoch in epochs] == [(20, 20)] * 2, name
        assert epochs[0] != epochs[1], name
