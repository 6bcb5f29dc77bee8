"""What earlier releases could store, beyond the folders in `tests/release_1` and `tests/release_2`."""

import json
import re
from itertools import islice
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsproc
from devkit.shards import audio, tars_of, write_tar
from devkit.toy import TOY
from wdsproc.codecs import registry
from wdsproc.runtime.loaders import Caller
from wdsproc.training import reader


@pytest.fixture
def tokenize(cli, tmp_path):
    members = {f"s{number}.flac": audio(0.05, number) for number in range(20)}
    shard = write_tar(tmp_path / "0.tar", members)
    return lambda *flags: cli("tokenize", shard, "-o", tmp_path / "out", "--workers=0", "--no-clip", *flags)


def edit_records(folder, pattern, edit):
    for path in folder.glob(f"__wdsproc__/{pattern}"):
        record = json.loads(path.read_text())
        edit(record)
        path.write_text(json.dumps(record))


def test_a_folder_with_other_defaults_is_verified_and_names_the_flags_that_resume_it(
    cli, tokenize, tiny_weights, tmp_path
):
    out = tmp_path / "out"
    codec = ("--codec", "hubert", "--weights", tiny_weights("hubert"))
    assert tokenize(*codec, "--layer", 2, "--normalize", "yes", "--normalize-eps", 1e-5).status == 0
    before = tars_of(out)
    unstated = {"layer": None, "normalize": None, "normalize_eps": None}
    edit_records(out, "runs/*.json", lambda run: run["codecs"]["hubert"].update(unstated))
    assert cli("verify", out).status == 0

    refused = tokenize(*codec)
    flags = re.search(r"with (--.*), or another folder", refused.err)[1]
    assert (refused.status, flags) == (2, "--layer 2 --normalize yes --normalize-eps 1e-05")
    assert tokenize(*codec, *flags.split(), "--redo", "all").status == 0 and tars_of(out) == before


def test_a_plug_in_with_the_name_of_one_of_ours_goes_on_by_its_path(
    cli, tokenize, tiny_weights, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    point = SimpleNamespace(name="dac", value=TOY)
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])
    assert registry.find_codec("dac") is registry.CODECS["dac"]
    assert tokenize("--codec", TOY).status == 0
    edit_records(out, "recipe.json", lambda recipe: recipe["streams"]["toy"].update(codec="dac"))
    edit_records(out, "runs/*.json", lambda run: run["codecs"]["toy"].update(name="dac"))
    assert cli("verify", out, "--codec", TOY).status == 0

    refused = tokenize("--codec", "dac", "--weights", tiny_weights("dac"))
    assert refused.status == 2 and f"with --codec {TOY}" in refused.err
    assert tokenize("--codec", TOY, "--redo", "all").status == 0


def test_a_receipt_that_counts_guessed_text_opens_with_a_warning(cli, tokenize, tmp_path):
    out = tmp_path / "out"
    tokenize("--codec", TOY)
    edit_records(out, "receipts/*.json", lambda receipt: receipt["text"].update(not_utf8=2, kept_as_utf8=1))
    status = cli("status", out)
    assert status.status == 0 and "an earlier release read 2 members as UTF-16" in status.err
    assert len(list(wdsproc.load(out))) == 20


def keys_of(samples):
    return [sample["__key__"] for sample in samples]


def test_workers_keep_the_order_where_the_loader_makes_the_batches(tokenize, tmp_path):
    tokenize("--codec", TOY)
    first = wdsproc.load(tmp_path / "out")
    second = wdsproc.load(tmp_path / "out")
    whole = list(DataLoader(second, 3, collate_fn=keys_of))
    assert list(islice(DataLoader(first, 3, num_workers=2, collate_fn=keys_of), 3)) == whole[:3]
    second.load_state_dict(first.state_dict(done=3))
    assert list(DataLoader(second, 3, num_workers=2, collate_fn=keys_of)) == whole[3:]


def test_the_positions_of_workers_that_took_one_sample_at_a_time_lose_and_repeat_none(
    tokenize, tmp_path, monkeypatch
):
    def loader():
        return StatefulDataLoader(wdsproc.load(tmp_path / "out"), 3, num_workers=2, collate_fn=keys_of)

    def without_stride(self):
        state = state_dict(self)
        del state["stride"]
        return state

    tokenize("--codec", TOY)
    state_dict = reader.Reader.state_dict
    with monkeypatch.context() as as_earlier_releases:
        as_earlier_releases.setattr(reader, "calling_loader", lambda: Caller(batch=1))
        as_earlier_releases.setattr(reader.Reader, "state_dict", without_stride)
        whole = list(loader())
        first = loader()
        assert list(islice(first, 3)) == whole[:3]

    second = loader()
    second.load_state_dict(first.state_dict())
    assert list(islice(second, 2)) == whole[3:5]
    third = loader()
    third.load_state_dict(second.state_dict())
    assert list(third) == whole[5:] != []
