"""Long recordings: pieces that a table lists, and those that `--cut vad` finds."""

import importlib.util
import io
import json
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdsproc
from devkit.recordings import flipped
from devkit.shards import read_tar, receipt, write_tar
from devkit.toy import TOY, Toy
from tests.support.corpora import RATE, lines, noise, saved
from tests.support.sources import write_files
from tests.support.tokens import make_tokens, stored
from wdsproc import stages
from wdsproc.audio import decoding
from wdsproc.audio.cutting import cut_recordings
from wdsproc.audio.destinations import DiskRecording
from wdsproc.audio.recordings import decode_audio
from wdsproc.codecs.resample import resample
from wdsproc.runtime.workers import run_in_workers
from wdsproc.samples.events import Piece, Sample
from wdsproc.tar.scanner import Member
from wdsproc.tokenizing.demos import EXAMPLES
from wdsproc.tokenizing.speech_spans import find_speech_spans
from wdsproc.tokenizing.vad import Silero


def with_pieces(data, spans):
    pieces = [{"key": f"p{n}", "start": a, "end": b, "json": {"n": n}} for n, (a, b) in enumerate(spans)]
    about = {"text": "all of it", "lang": "en", "wdsproc_pieces": pieces}
    return {"r.flac": data, "r.json": json.dumps(about).encode()}


def test_a_piece_s_tokens_are_those_of_that_piece_alone(tmp_path, tiny_weights, monkeypatch):
    wave, spans, calls = noise(0, 3), [(0.7301, 1.2), (0.1, 0.9), (0.5, 0.50003)], []
    monkeypatch.setattr(decoding, "decode_audio", lambda *given: calls.append(1) or decode_audio(*given))
    mimi = wdsproc.CodecSettings("mimi", str(tiny_weights("mimi")))
    cut = make_tokens(tmp_path / "cut", {"0": with_pieces(saved(wave, rate=22050), spans)}, mimi)
    assert len(calls) == 1
    parts = {
        f"p{n}.flac": saved(wave[round(a * 22050) : round(b * 22050)], rate=22050)
        for n, (a, b) in enumerate(spans)
    }
    alone = stored(make_tokens(tmp_path / "alone", {"0": parts}, mimi), "mimi.npy")
    assert {key: codes.tolist() for key, codes in stored(cut, "mimi.npy").items()} == {
        k: v.tolist() for k, v in alone.items()
    }
    about = json.loads(read_tar(cut / "0.tar")["p0.json"])
    assert about == {"recording": "r", "lang": "en", "n": 0, "start": 0.7301, "end": 1.2}


def test_counts_are_of_pieces_and_each_that_is_left_out_is_named(tmp_path):
    spans = [(0, 0.5), (0.2, 0.2), (0.5, 9), (0, 0.01), (0.1, 0.4), (0.5, 1.05)]
    shards = {
        "0": with_pieces(saved(noise(0, 1)), spans),
        "1": with_pieces(flipped(saved(noise(0, 1)), 20000), spans[:2]),
    }
    out = make_tokens(tmp_path, shards, selection=wdsproc.Selection(min_seconds=0.1, where="n != 4"))
    left_out = {each["key"]: each["code"] for each in receipt(out, "0")["problems"]}
    assert left_out == {
        "p1": "bad_segment",
        "p2": "bad_segment",
        "p3": "below_min_seconds",
        "p4": "not_chosen",
    }
    assert receipt(out, "0")["counts"] == {"read": 6, "written": 2, "filtered": 2, "rejected": 2}
    assert json.loads(read_tar(out / "0.tar")["p5.json"])["end"] == 1.0
    assert receipt(out, "1")["counts"] == {"read": 2, "written": 0, "filtered": 0, "rejected": 2}


def test_memory_does_not_follow_the_recording_s_length():
    data = saved(np.zeros(1800 * RATE, np.int16), "WAV")  # 115 MB as floats
    sample = Sample("r", 0, {"wav": Member("r.wav", 0, len(data), data)})
    sample.pieces = [Piece(str(n), 10.0 * n, 10.0 * n + 10) for n in range(180)]
    tracemalloc.start()
    seconds = sum(each.clips["wav"].seconds for each in cut_recordings([sample], wdsproc.Selection()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert seconds == 1800 and peak < 50e6


@pytest.fixture(scope="module")
def talk():
    """The example clips with pauses of 0.6 and 2 s between them, and where each lies."""
    parts, spans = [np.zeros(RATE, np.float32)], []
    clips = [
        data
        for tar in sorted(EXAMPLES.glob("*.tar"))
        for name, data in read_tar(tar).items()
        if "json" not in name
    ]
    for number, data in enumerate(clips[:14]):
        wave, rate = soundfile.read(io.BytesIO(data), dtype="float32")
        wave = resample(torch.from_numpy(wave), rate, RATE).numpy()
        loud = sum(map(len, parts)) + np.flatnonzero(abs(wave) > 0.05)
        spans.append((loud[0] / RATE, loud[-1] / RATE))
        parts += [wave, np.zeros(round((0.6, 2)[number % 2] * RATE), np.float32)]
    return (np.concatenate(parts).clip(-1, 1) * 32767).astype(np.int16), spans


def test_the_batched_model_gives_the_publisher_s_probabilities_also_for_a_worker(talk):
    folder = Path(importlib.util.find_spec("silero_vad").origin).parent
    model, wave = torch.jit.load(folder / "data/silero_vad.jit"), talk[0][: 35 * RATE + 77]
    theirs = model.audio_forward(torch.from_numpy(wave / np.float32(32768)), RATE)[0].numpy()
    with closing(Silero(30, torch.device("cpu"))) as silero, closing(DiskRecording([None])) as tape:
        decode_audio(saved(wave), tape)
        assert len(wave) > 32 * RATE and np.allclose(
            silero.compute_probabilities(tape, RATE), theirs, atol=1e-4
        )
        silero.serve()
        (remote,) = (
            each
            for each in run_in_workers((silero.compute_probabilities(tape, RATE) for _ in "1"), 1)
            if each is not None
        )
    assert np.allclose(remote, theirs, atol=1e-4) and theirs.min() < 0.1 < 0.9 < theirs.max()


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_cuts_fall_in_pauses_and_no_speech_is_lost(cli, talk, tmp_path, rate):
    wave, spans = resample(torch.from_numpy(talk[0] / np.float32(32768)), RATE, rate).numpy(), talk[1]
    most = round(max(b - a for a, b in spans) + 1)
    members = {
        "long.flac": saved(wave.clip(-1, 1), rate=rate),
        "long.txt": b"every word",
        "mute.flac": saved(noise(0, most + 1) * 0),
    }
    shard = write_tar(tmp_path / "in/0.tar", members | {"short.flac": saved(noise(0)), "short.txt": b"kept"})
    result = cli(
        "tokenize", shard, "-o", tmp_path / "out", "--codec", TOY, "--cut", "vad", "--max-seconds", most
    )
    *pieces, short = wdsproc.load(tmp_path / "out", shuffle=False)
    found = [(each["json"]["start"], each["json"]["end"]) for each in pieces]
    assert all(any(start <= a + 0.05 and b - 0.05 <= end for start, end in found) for a, b in spans)
    assert all(0 < end - start <= most for start, end in found) and sorted(sum(found, ())) == list(
        sum(found, ())
    )
    assert {each["text"] for each in pieces} == {""} and "1 recording had a caption" in result.err
    assert (short["text"], short["json"]) == ("kept", {"recording": "short", "start": 0, "end": 0.2})
    assert [(p["key"], p["code"]) for p in receipt(tmp_path / "out", "0")["problems"]] == [
        ("mute", "no_speech")
    ]
    dropped = len(wave) / rate - sum(end - start for start, end in found) + most + 1
    status = cli("status", tmp_path / "out", "--json")
    assert status.json["vad_dropped_seconds"] == pytest.approx(dropped, abs=0.002)
    assert "dropped by --cut vad" in result.err and "dropped by --cut vad" in status.err
    if rate == RATE:
        sound = torch.from_numpy(soundfile.read(io.BytesIO(members["long.flac"]), dtype="float32")[0])
        alone = Toy(4).encode([sound[round(start * rate) : round(end * rate)] for start, end in found])
        assert all(torch.equal(each["toy"], codes) for each, codes in zip(pieces, alone, strict=True))


@given(
    st.lists(st.tuples(st.sampled_from([0, 0.4, 1]), st.integers(1, 200)), min_size=1, max_size=8),
    st.floats(0.1, 9),
    st.sampled_from([8000, 22051]),
)
def test_spans_are_in_order_within_the_limit_and_cover_all_speech(runs, longest, rate):
    probabilities = np.concatenate([np.full(length, value) for value, length in runs])
    samples = int(len(probabilities) * 0.032 * rate)
    spans = find_speech_spans(probabilities, samples, rate, longest)
    edges = [0, *sum(spans, ()), samples]
    assert edges == sorted(edges) and all(0 < (stop - start) / rate <= longest for start, stop in spans)
    middles = (np.flatnonzero(probabilities == 1) + 0.5) * 0.032 * rate
    assert all(any(start <= middle < stop for start, stop in spans) for middle in middles)


def test_the_stages_see_pieces_too(tmp_path):
    rows = [{"audio_filepath": "a.flac", "offset": n, "duration": 0.5} for n in range(2)]
    wdsproc.pack(
        write_files(tmp_path, {"a.flac": saved(noise(0, 2)), "m.json": lines(rows)}) / "m.json",
        tmp_path / "p",
    )

    samples = stages.to_dicts()(
        stages.decode()(stages.read_shards()([{"url": str(tmp_path / "p/000000.tar")}]))
    )
    assert [(each["__key__"], len(each["flac"][0])) for each in samples] == [
        ("a-00000000-00000500", 8000),
        ("a-00001000-00001500", 8000),
    ]
