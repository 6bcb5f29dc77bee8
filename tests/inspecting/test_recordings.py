"""`wdsproc.recordings` gives every sample's own sound, once."""

# ruff: noqa: F811 - fixtures are imported
import json
import pickle
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import wdsproc
from devkit.recordings import by_soundfile, pcm
from devkit.s3 import s3  # noqa: F401
from devkit.shards import tar_bytes, write_tar
from devkit.toy import TOY
from tests.support import corpora
from tests.support.sources import write_files
from tests.support.tokens import SIZES, corpus, make_tokens, stored  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc import DataError, RunSettings, Selection, TransferError, UsageError
from wdsproc.audio import decoding, mixing
from wdsproc.codecs.resample import resample
from wdsproc.corpus.reading.loader import Loader
from wdsproc.samples.fields import safe_key
from wdsproc.samples.reading import ShardReader

IN_PROCESS = RunSettings(workers=0)


def flac(values, rate=16000):
    return by_soundfile(values, "FLAC", rate=rate)


def mono(values):
    return (values.mean(1) / 32768).astype(np.float32)


def with_pieces(key, values, count):
    """A recording whose JSON lists `count` pieces of 0.1 s, as `pack` writes it."""
    pieces = [{"key": f"{key}{n}", "start": n / 10, "end": (n + 1) / 10} for n in range(count)]
    return {f"{key}.flac": flac(values), f"{key}.json": json.dumps({"wdsproc_pieces": pieces}).encode()}


def waves_of(out, **options):
    data = wdsproc.recordings(out, **options)
    items = list(data)
    waves = {key: wave for key, wave, _ in items}
    assert len(data) == len(items) == len(waves)
    assert all(wave.dtype == np.float32 and wave.flags.writeable for wave in waves.values())
    return waves


def assert_waves(found, wanted):
    assert found.keys() == wanted.keys()
    for key, wave in wanted.items():
        assert np.array_equal(found[key], wave), key


def record_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_pieces_and_channels_of_a_table_come_as_they_were_cut(tmp_path, monkeypatch):
    call, first, second = pcm(16000, channels=2), pcm(seed=3), pcm(seed=4)
    members = {"call.flac": flac(call), "talk.0.flac": flac(first), "talk.1.flac": flac(second)}
    rows = [
        {"audio": "call.flac", "id": "left", "start": 0.1, "end": 0.6, "channel": 0},
        {"audio": "call.flac", "id": "right", "start": 0.5, "end": 1.0, "channel": 1},
        {"audio": "talk.0.flac", "text": "a"},
        {"audio": "talk.1.flac", "text": "b"},
    ]
    table = tmp_path / "table.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = make_tokens(tmp_path, {"0": members}, metadata=str(table))
    decoded = record_calls(monkeypatch, decoding, "decode_audio")
    wanted = {"left": call[1600:9600, :1], "right": call[8000:, 1:]}
    wanted |= {safe_key("talk.0"): first, safe_key("talk.1"): second}
    assert_waves(waves_of(out), {key: mono(values) for key, values in wanted.items()})
    assert len(decoded) == 3


@pytest.mark.parametrize("job", [wdsproc.tokenize, wdsproc.pack])
@pytest.mark.parametrize(
    ("make", "source"),
    [
        (corpora.kaldi, "data"),
        (corpora.gigaspeech, "gigaspeech/GigaSpeech.json"),
        (corpora.nemo, "nemo/dev_manifest.json"),
        (corpora.parquet, "dataset"),
        (corpora.ljspeech, "LJSpeech-1.1.tar.bz2"),
    ],
)
def test_a_corpus_gives_its_utterances_whether_tokenized_or_packed(tmp_path, monkeypatch, job, make, source):
    monkeypatch.chdir(tmp_path)
    utterances = make()
    wdsproc.tokenize(source, "tokens", TOY, run=IN_PROCESS)
    samples = list(wdsproc.load("tokens", split=None))
    key_counts = Counter(sample["__key__"] for sample in samples)
    wanted = {}
    for sample in samples:
        name = sample["__key__"]
        if key_counts[name] > 1:  # The rows of parquet are numbered anew in each split.
            name = f"{sample['__url__'].rpartition('/tokens/')[2].removesuffix('.tar')}/{name}"
        wanted[name] = mono(utterances[sample["text"]][0])
    assert len(wanted) == len(utterances)
    out = "tokens"
    if job is wdsproc.pack:
        out = "packed"
        wdsproc.pack(source, out, run=IN_PROCESS)
    assert_waves(waves_of(out), wanted)
    in_workers = DataLoader(wdsproc.recordings(out), batch_size=None, num_workers=2)
    assert_waves({key: wave.numpy() for key, wave, _ in in_workers}, wanted)


def test_kept_audio_needs_no_source_and_a_field_chooses_the_recording(tmp_path):
    english, french = pcm(seed=1), pcm(4410, seed=2)
    members = {"a.en.flac": flac(english), "a.fr.flac": flac(french, rate=22050)}
    plain = make_tokens(tmp_path / "plain", {"0": members})
    kept = make_tokens(tmp_path / "kept", {"0": members}, selection=Selection(keep_audio=True))
    shutil.rmtree(tmp_path / "kept/in")
    for out in (plain, kept):
        assert_waves(waves_of(out, field="en"), {"a": mono(english)})
        assert [rate for _, _, rate in wdsproc.recordings(out, field="fr.flac")] == [22050]
        ((_, wave, rate),) = wdsproc.recordings(out, field="fr", sample_rate=16000)
        assert rate == 16000 and np.array_equal(wave, resample(torch.from_numpy(mono(french)), 22050, 16000))
        for field in (None, "de"):
            with pytest.raises(UsageError, match="has en.flac, fr.flac: choose one"):
                wdsproc.recordings(out, field=field)
        with pytest.raises(UsageError, match="not made with --channels each"):
            wdsproc.recordings(out, field="en", channel=0)


def test_a_channel_that_was_kept_apart_comes_alone_and_verify_finds_it_too(tmp_path):
    call = pcm(channels=2)
    each = Selection(channels="each")
    cut = make_tokens(tmp_path / "cut", {"0": with_pieces("a", call, count=2)}, selection=each)
    whole = make_tokens(tmp_path / "whole", {"0": {"a.en.flac": flac(call)}}, selection=each)
    keeping = Selection(channels="each", keep_audio=True)
    kept = make_tokens(tmp_path / "kept", {"0": {"a.en.flac": flac(call)}}, selection=keeping)
    for channel in range(2):
        side = mono(call[:, channel, None])
        assert_waves(waves_of(cut, channel=channel), {"a0": side[:1600], "a1": side[1600:]})
        assert_waves(waves_of(whole, channel=channel, field="en"), {"a": side})
        assert_waves(waves_of(kept, channel=channel), {"a": side})
    for channel in (None, 2):
        with pytest.raises(UsageError, match="has ch0.flac, ch1.flac: choose one of those with channel="):
            wdsproc.recordings(cut, channel=channel)
    for out, clips in ((cut, 4), (whole, 2)):
        report = wdsproc.verify(out, codecs=[wdsproc.CodecSettings(TOY)])
        assert (report.exit_code, report.streams["toy"].clips) == (0, clips)


@pytest.mark.parametrize("world_size", [2, 3, 7, 100])
def test_ranks_get_each_sample_once_and_read_only_their_own_shards(corpus, monkeypatch, world_size):
    opened = record_calls(monkeypatch, ShardReader, "__call__")
    keys = []
    for rank in range(world_size):
        opened.clear()
        own_keys = list(waves_of(corpus, rank=rank, world_size=world_size))
        assert abs(len(own_keys) - 88 / world_size) <= 1 + 0.1 * 88 / world_size
        own_shards = {f"{corpus.parent}/in/{key.rpartition('/')[0]}.tar" for key in own_keys}
        assert sorted(source.url for _, (source,) in opened) == sorted(own_shards)
        keys += own_keys
    assert sorted(keys) == sorted(stored(corpus))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_of_launched_ranks_get_each_chosen_sample_once(corpus, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    keys = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        data = wdsproc.recordings(corpus, split="train", where="n > 4 and seconds < 0.7")
        own_keys = [key for key, _, _ in DataLoader(data, batch_size=None, num_workers=3)]
        assert (data.rank, len(data)) == (rank, len(own_keys))
        keys += own_keys
    loaded = wdsproc.load(corpus, where="n > 4 and seconds < 0.7", rank=0, world_size=1)
    assert sorted(keys) == sorted(sample["__key__"] for sample in loaded) and 20 < len(keys) < 80
    with pytest.raises(UsageError, match="nn"):
        wdsproc.recordings(corpus, where="nn > 4")


def test_ranks_share_one_shard_and_decode_each_recording_once(tmp_path, monkeypatch):
    members = {}
    for number, key in enumerate("abcd"):
        members |= with_pieces(key, pcm(16000, seed=number), count=5 + number)
    out = make_tokens(tmp_path, {"0": members})
    decoded = record_calls(monkeypatch, decoding, "decode_audio")
    shares = [Counter(key[0] for key in waves_of(out, rank=rank, world_size=2)) for rank in range(2)]
    assert shares == [{"a": 5, "b": 6}, {"c": 7, "d": 8}] and len(decoded) == 4


def test_a_long_recording_is_not_held_in_memory(tmp_path):
    pieces = [{"key": f"p{n}", "start": 10 * n, "end": 10 * n + 10} for n in range(120)]
    silence = np.zeros((1200 * 16000, 1), np.int16)  # This decodes to 77 MB.
    members = {"r.flac": flac(silence), "r.json": json.dumps({"wdsproc_pieces": pieces}).encode()}
    data = wdsproc.recordings(make_tokens(tmp_path, {"0": members}))
    tracemalloc.start()
    samples = sum(len(wave) for _, wave, _ in data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert samples == len(silence) and peak < 40e6


def test_a_key_of_several_shards_comes_with_its_shard_even_across_splits(tmp_path):
    sounds = [pcm(seed=seed) for seed in range(3)]
    shards = {"train/0": {"a.flac": flac(sounds[0]), "b.flac": flac(sounds[1])}}
    out = make_tokens(tmp_path, shards | {"test/0": {"a.flac": flac(sounds[2])}})
    assert_waves(waves_of(out, split="train"), {"train/0/a": mono(sounds[0]), "b": mono(sounds[1])})
    assert_waves(waves_of(out, split="test"), {"test/0/a": mono(sounds[2])})

    table = tmp_path / "table.jsonl"
    lines = [json.dumps({"key": key, "sum": int(wave.sum() * 32768)}) for key, wave in waves_of(out).items()]
    table.write_text("\n".join(lines))
    loaded = wdsproc.load(out, split=None, metadata=table, shuffle=False)
    sums = {(Path(each["__url__"]).parent.name, each["__key__"]): each["json"]["sum"] for each in loaded}
    places = [("train", "a"), ("train", "b"), ("test", "a")]
    assert sums == {
        place: int(mono(sound).sum() * 32768) for place, sound in zip(places, sounds, strict=True)
    }


def test_of_two_samples_with_one_key_the_one_that_was_kept_comes(tmp_path):
    kept = pcm() // 2
    members = [("a.flac", flac(-kept)), ("a.json", b'{"n": 0}'), ("b.flac", flac(kept)), ("b.json", b"{}")]
    members += [("a.flac", flac(kept)), ("a.json", b'{"n": 1}')]
    out = make_tokens(tmp_path, {"0": members}, selection=Selection(where="n == 1"))
    assert_waves(waves_of(out), {"a": mono(kept)})


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"r.flac": flac(-(pcm(4800) // 2))}, "has changed since it was tokenized: r. now has another sound"),
        ({"r.flac": flac(pcm(4800) // 2, rate=8000)}, "r. now has another sound"),
        ({"r.flac": flac(pcm(4800)[:4000] // 2)}, "r2 lies outside r.flac"),
        ({"r.flac": b"no sound"}, "has changed since it was tokenized: r.flac"),
        ({"r.wav": flac(pcm(4800))}, "r has no flac"),
        ({"other.flac": flac(pcm(4800))}, "no longer holds r"),
    ],
)
def test_a_changed_source_is_an_error_and_gives_no_other_sound(tmp_path, changed, words):
    values = pcm(4800) // 2
    out = make_tokens(tmp_path, {"0": with_pieces("r", values, count=3)})
    shutil.copytree(tmp_path / "in", tmp_path / "copy")
    write_tar(tmp_path / "in/0.tar", changed)
    wanted = {f"r{n}": mono(values[1600 * n : 1600 * (n + 1)]) for n in range(3)}
    with pytest.raises(DataError, match=f"0.tar.*{words}.*sources="):
        for key, wave, _ in wdsproc.recordings(out):
            assert np.array_equal(wave, wanted[key])
    assert_waves(waves_of(out, sources=tmp_path / "copy"), wanted)


def test_a_corpus_may_move_but_not_change_and_a_rank_reads_only_its_own_files(tmp_path, monkeypatch):
    sounds = {name: pcm(seed=seed) // 2 for seed, name in enumerate("abcd")}
    files = {f"{name}.wav": by_soundfile(values, "WAV") for name, values in sounds.items()}
    out = tmp_path / "out"
    wdsproc.tokenize(write_files(tmp_path / "wavs", files), out, TOY, run=IN_PROCESS)
    moved = (tmp_path / "wavs").rename(tmp_path / "moved")
    with pytest.raises(TransferError, match="sources="):
        wdsproc.recordings(out)

    data = wdsproc.recordings(out, sources=moved, rank=1, world_size=2)
    loaded = record_calls(monkeypatch, Loader, "load")
    assert [key for key, _, _ in data] == ["c", "d"] and len(loaded) == 2
    as_spawned = pickle.loads(pickle.dumps(data))
    assert_waves({key: wave for key, wave, _ in as_spawned}, {key: mono(sounds[key]) for key in "cd"})

    (moved / "b.wav").write_bytes(by_soundfile(-sounds["b"], "WAV"))
    with pytest.raises(DataError, match="b now has another sound"):
        waves_of(out, sources=moved)
    (moved / "b.wav").unlink()
    with pytest.raises(DataError, match="no longer holds b"):
        waves_of(out, sources=moved)


def test_an_unchanged_file_passes_though_its_decoder_rounds_otherwise(tmp_path, monkeypatch):
    files = {"a.mp3": by_soundfile(pcm(), "MP3")}
    wdsproc.tokenize(write_files(tmp_path / "mp3s", files), tmp_path / "tokens", TOY, run=IN_PROCESS)
    folders = [tmp_path / "tokens", make_tokens(tmp_path, {"0": files})]
    exact = waves_of(folders[0])["a"]
    mix = mixing._mix_to_mono
    monkeypatch.setattr(mixing, "_mix_to_mono", lambda *given: np.nextafter(mix(*given), np.float32(2)))
    for out in folders:
        assert 0 < np.abs(waves_of(out)["a"] - exact).max() < 1e-6


def test_the_source_may_be_on_s3(tmp_path, s3):
    source = s3.put("in/0.tar", tar_bytes({"a.flac": flac(pcm())}))
    wdsproc.tokenize(source, tmp_path / "out", TOY, run=IN_PROCESS)
    ((key, wave, rate),) = wdsproc.recordings(tmp_path / "out")
    assert (key, rate) == ("a", 16000) and np.array_equal(wave, mono(pcm()))


def test_a_transfer_that_begins_again_gives_no_sample_twice(tmp_path, web):
    sounds = {f"s{number}": pcm(seed=number) for number in range(12)}
    out = make_tokens(tmp_path, {"0": {f"{key}.flac": flac(values) for key, values in sounds.items()}})
    tar = (tmp_path / "in/0.tar").read_bytes()
    bodies = [tar[: len(tar) * 3 // 4], tar]
    web.answer = lambda request: request.reply(bodies.pop(0), length=len(tar))
    found = waves_of(out, sources=f"{web.url}/0.tar")
    assert_waves(found, {key: mono(values) for key, values in sounds.items()})
    assert not bodies


def test_an_unfinished_folder_is_refused_and_a_failed_shard_is_named(tmp_path):
    write_tar(tmp_path / "in/0.tar", {"a.flac": flac(pcm())})
    write_tar(tmp_path / "in/1.tar", {"b.flac": b"no sound"})
    wdsproc.tokenize(tmp_path / "in", tmp_path / "out", TOY, run=IN_PROCESS)
    with pytest.warns(UserWarning, match="without 1 failed shard, such as 1"):
        assert list(waves_of(tmp_path / "out")) == ["a"]
    Path(tmp_path, "out/__wdsproc__/receipts/1.json").unlink()
    with pytest.raises(UsageError, match="is not finished, as it lacks the shard 1"):
        wdsproc.recordings(tmp_path / "out")


def test_what_a_packed_folder_cannot_give_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wdsproc.pack(write_files(Path("wavs"), {"a.wav": b"no sound"}), "bad", run=IN_PROCESS)
    with pytest.raises(DataError, match="000000.tar: a.wav"):
        waves_of("bad")
    corpora.kaldi()
    wdsproc.pack("data", "packed", run=IN_PROCESS)
    with pytest.raises(UsageError, match="cannot see their pieces"):
        wdsproc.recordings("packed", where="start > 0")


def test_accelerate_may_not_divide_the_samples_again(corpus):
    data_loader = pytest.importorskip("accelerate.data_loader")
    data = wdsproc.recordings(corpus, split="valid")
    loader = DataLoader(data, batch_size=2, collate_fn=list)
    prepared = data_loader.prepare_data_loader(
        loader, num_processes=2, process_index=0, dispatch_batches=False
    )
    dispatched = data_loader.prepare_data_loader(loader, put_on_device=True, dispatch_batches=True)
    for each in (prepared, dispatched):
        with pytest.raises(UsageError, match="do not give its loader to accelerator.prepare"):
            list(each)
    assert sum(map(len, loader)) == SIZES["valid/0"]
