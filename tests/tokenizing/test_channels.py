"""`--channels each`: the channels of a recording as streams of one sample, through every command."""

import io
import json

import numpy as np
import pytest
import soundfile
import torch

import wdsproc
from devkit.folders import byte_tokenizer
from devkit.shards import array, read_tar, receipt, write_tar
from devkit.toy import TOY, Toy
from tests.support.corpora import RATE, noise, saved
from tests.support.rows import parquet_rows, small  # noqa: F401
from tests.support.sources import load_dataset, write_files
from tests.support.tokens import make_tokens, stored
from wdsproc import Selection, stages
from wdsproc.codecs.resample import resample
from wdsproc.tokenizing.demos import EXAMPLES

EACH = Selection(channels="each")
ONE_SIDED = noise(4, 0.3, 2) * np.array([0, 1], np.int16)
WAVES = {"call": noise(1, 1, 2), "mono": noise(2, 0.5), "room": noise(3, 0.2, 3), "one-sided": ONE_SIDED}


def alone(wave):
    """The toy's codes of int16 `[samples]`."""
    return Toy(4).encode([torch.from_numpy(wave / np.float32(32768))])[0].tolist()


def codes_in(tar):
    return {name: array(data).tolist() for name, data in read_tar(tar).items() if name.endswith(".toy.npy")}


def codes_of(key, wave, channels=None):
    channels = channels or range(wave.shape[1])
    return {f"{key}.ch{channel}.toy.npy": alone(wave[:, channel]) for channel in channels}


def index_of(out, name="0"):
    lines = (out / f"__wdsproc__/index/{name}.jsonl").read_text().splitlines()
    return {row["key"]: row for row in map(json.loads, lines)}


def members_of(waves):
    members = {}
    for key, wave in waves.items():
        members[f"{key}.flac"] = saved(wave)
        members[f"{key}.json"] = json.dumps({"text": f"said in {key}", "speaker": "s"}).encode()
    return members


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return make_tokens(tmp_path_factory.mktemp("calls"), {"0": members_of(WAVES)}, selection=EACH)


def test_each_channel_has_the_codes_and_the_levels_of_that_channel_alone(calls, tmp_path):
    wanted = {}
    sides = {}
    for key, wave in WAVES.items():
        wanted |= codes_of(key, wave)
        sides |= {f"{key}-{n}.flac": saved(wave[:, n]) for n in range(wave.shape[1])}
    assert codes_in(calls / "0.tar") == wanted

    index_of_sides = index_of(make_tokens(tmp_path, {"0": sides}))
    for key, row in index_of(calls).items():
        channels = range(WAVES[key].shape[1])
        assert row["source"] == {
            f"ch{n}.flac": index_of_sides[f"{key}-{n}"]["source"]["flac"] for n in channels
        }
    assert index_of(calls)["one-sided"]["source"]["ch0.flac"]["rms_db"] == -200
    assert receipt(calls, "0")["audio_seconds"] == pytest.approx(2.0)


def test_a_real_codec_gives_each_side_what_it_gives_a_mono_file(tmp_path, tiny_weights):
    mimi = wdsproc.CodecSettings("mimi", str(tiny_weights("mimi")))
    wave = noise(0, 0.6, 2)
    out = make_tokens(tmp_path, {"0": {"a.en.wav": saved(wave, "WAV", 8000)}}, mimi, selection=EACH)
    tokenizer = wdsproc.AudioTokenizer(mimi)
    left, right = (stored(out, f"en.ch{n}.mimi.npy")["a"] for n in range(2))
    assert np.array_equal(left, tokenizer.encode(wave[:, 0], 8000))
    assert np.array_equal(right, tokenizer.encode(wave[:, 1], 8000))
    assert not np.array_equal(left, right)


def test_a_recording_of_several_blocks_stays_in_step(tmp_path):
    wave = noise(0, 40, 2)
    out = make_tokens(tmp_path, {"0": {"a.wav": saved(wave, "WAV")}}, selection=EACH)
    assert codes_in(out / "0.tar") == codes_of("a", wave)


def test_the_limit_on_memory_counts_all_channels_and_their_number_may_not_change(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsproc.core.limits.AUDIO_SAMPLES", RATE)
    members = {
        "long.flac": saved(noise(0, 0.6, 2)),
        "joined.flac": saved(noise(1, 0.1, 2)) + saved(noise(2, 0.1)),
        "fits.flac": saved(noise(3, 0.6)),
    }
    out = make_tokens(tmp_path, {"0": members}, selection=EACH)
    problems = {problem["key"]: problem["detail"] for problem in receipt(out, "0")["problems"]}
    assert problems.keys() == {"long", "joined"}
    assert "--cut vad" in problems["long"] and "from 2 to 1" in problems["joined"]


def test_the_setting_is_in_the_recipe_only_if_it_is_used(cli, calls, tmp_path):
    refused = cli("tokenize", calls.parent / "in", "-o", calls, "--codec", TOY)
    assert refused.status == 2 and 'channels is "each" in the folder' in refused.err
    assert (
        cli("tokenize", calls.parent / "in", "-o", tmp_path, "--codec", TOY, "--channels", "mix").status == 0
    )
    assert "channels" not in json.loads((tmp_path / "__wdsproc__/recipe.json").read_text())
    with pytest.raises(wdsproc.UsageError, match="--channels must be one of mix, each"):
        Selection(channels="both")


def test_a_sample_is_kept_if_each_side_meets_the_condition_and_may_keep_its_file(tmp_path):
    selection = Selection(channels="each", where="rms_db > -60 and seconds > 0.25", keep_audio=True)
    members = members_of(WAVES)
    out = make_tokens(tmp_path, {"0": members}, selection=selection)
    assert list(index_of(out)) == ["call", "mono"]
    assert read_tar(out / "0.tar")["call.flac"] == members["call.flac"]
    assert "ch0.flac has rms_db -200" in receipt(out, "0")["problems"][-1]["detail"]


def test_sides_that_have_changed_places_are_written_again(tmp_path):
    make_tokens(tmp_path, {"0": {"a.flac": saved(WAVES["call"])}}, selection=EACH)
    swapped = WAVES["call"][:, ::-1]
    out = make_tokens(tmp_path, {"0": {"a.flac": saved(swapped)}}, selection=EACH)
    assert codes_in(out / "0.tar") == codes_of("a", swapped)


def test_a_corpus_s_pieces_keep_the_numbers_of_their_channels(cli, tmp_path):
    wave = noise(0, 2, 3)
    rows = [
        {"audio_filepath": "r.wav", "offset": 0, "duration": 0.5, "text": "all"},
        {"audio_filepath": "r.wav", "offset": 0.5, "duration": 0.5, "channel_selector": 2, "text": "third"},
        {"audio_filepath": "r.wav", "offset": 1, "duration": 0.5, "channel_selector": [2, 1], "text": "two"},
    ]
    manifest = "".join(json.dumps(row) + "\n" for row in rows)
    write_files(tmp_path / "in", {"r.wav": saved(wave, "WAV"), "manifest.jsonl": manifest})
    out = tmp_path / "out"
    result = cli("tokenize", tmp_path / "in/manifest.jsonl", "-o", out, "--codec", TOY, "--channels", "each")
    assert result.status == 0, result.err
    keys = {sample["text"]: sample["__key__"] for sample in wdsproc.load(out)}
    assert codes_in(out / "000000.tar") == (
        codes_of(keys["all"], wave[:8000])
        | codes_of(keys["third"], wave[8000:16000], [2])
        | codes_of(keys["two"], wave[16000:24000], [1, 2])
    )
    assert receipt(out, "000000")["audio_seconds"] == pytest.approx(1.5)
    verified = cli("verify", out, "--codec", TOY, "--json")
    assert (verified.status, verified.json["streams"]["toy"]["clips"]) == (0, 6)


def test_vad_cuts_both_sides_alike_and_keeps_the_speech_of_either(tmp_path):
    data = next(data for name, data in read_tar(min(EXAMPLES.glob("*.tar"))).items() if "json" not in name)
    speech, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    speech = (resample(torch.from_numpy(speech), rate, RATE).numpy().clip(-1, 1) * 32767).astype(np.int16)
    pause = np.zeros((2 * RATE, 2), np.int16)
    # The speech is on the left, then on the right, and then on both sides in opposite phase.
    turns = [speech[:, None] * np.array(gains, np.int16) for gains in ([1, 0], [0, 1], [1, -1])]
    wave = np.concatenate([part for turn in turns for part in (pause, turn)])
    selection = Selection(channels="each", cut="vad", max_seconds=len(speech) / RATE + 1)
    members = {"talk.flac": saved(wave), "short.flac": saved(WAVES["room"])}
    out = make_tokens(tmp_path, {"0": members}, selection=selection)

    wanted = codes_of("short", WAVES["room"])
    kept = np.zeros(len(wave), bool)
    for key, row in index_of(out).items():
        if key != "short":
            span = slice(row["piece"]["start"], row["piece"]["start"] + row["source"]["ch1.flac"]["samples"])
            wanted |= codes_of(key, wave[span])
            kept[span] = True
    assert codes_in(out / "0.tar") == wanted
    assert kept[abs(wave).max(1) > 3000].all() and kept.mean() < 0.9
    assert receipt(out, "0")["problems"] == []


def test_a_side_has_its_own_caption_or_its_recording_s_or_the_sample_s(calls, tmp_path):
    assert [sample["text"] for sample in wdsproc.load(calls, streams=["ch0.toy"], shuffle=False)] == [
        f"said in {key}" for key in WAVES
    ]
    members = {"a.en.flac": saved(noise(0, 0.2, 2)), "a.fr.flac": saved(noise(1, 0.2, 2))}
    members |= {"a.en.txt": b"english", "a.fr.txt": b"french", "a.fr.ch1.txt": b"the right side"}
    out = make_tokens(tmp_path, {"0": members}, selection=EACH)
    for stream, text in {"en.ch1": "english", "fr.ch0": "french", "fr.ch1": "the right side"}.items():
        (sample,) = wdsproc.load(out, streams=[f"{stream}.toy"])
        assert sample["text"] == text
    assert receipt(out, "0")["audio_seconds"] == pytest.approx(0.4)


@pytest.mark.filterwarnings("ignore:.*is read without")
def test_no_side_or_recording_is_trained_on_the_words_of_another(tmp_path):
    members = {"own.flac": saved(noise(0, 0.2, 2)), "own.ch0.txt": b"left"}
    members |= {"other.flac": saved(noise(1, 0.2, 2)), "other.ch1.txt": b"right"}
    members |= {"whole.flac": saved(noise(2, 0.2, 2)), "whole.txt": b"both"}
    members |= {"mono.flac": saved(noise(3, 0.2, 1)), "mono.txt": b"alone"}
    out = make_tokens(tmp_path / "calls", {"0": members}, selection=EACH)
    options = {"streams": "ch0.toy", "shuffle": False}
    assert [sample["text"] for sample in wdsproc.load(out, **options)] == ["left", "", "both", "alone"]
    rows = wdsproc.load(out, template="tts", tokenizer=byte_tokenizer(tmp_path / "tokenizer"), **options)
    assert [row["__key__"] for row in rows] == ["own", "mono"]

    members = {"a.en.flac": saved(noise(0, 0.2, 1)), "a.fr.flac": saved(noise(1, 0.2, 1)), "a.fr.txt": b"oui"}
    out = make_tokens(tmp_path / "pairs", {"0": members})
    assert [next(iter(wdsproc.load(out, streams=f"{name}.toy")))["text"] for name in ("en", "fr")] == [
        "",
        "oui",
    ]


def test_load_crops_the_same_stretch_from_both_sides_and_batches_mono_with_stereo(calls):
    left, right = (np.array(alone(WAVES["call"][:, n])) for n in range(2))
    starts = set()
    for seed in range(4):
        samples = {sample["__key__"]: sample for sample in wdsproc.load(calls, crop_frames=7, seed=seed)}
        call = samples["call"]
        (start,) = [n for n in range(44) if np.array_equal(call["ch0.toy"], left[:, n : n + 7])]
        assert np.array_equal(call["ch1.toy"], right[:, start : start + 7])
        starts.add(start)
    assert len(starts) > 1
    (batch,) = wdsproc.load(calls, batch_size=4, shuffle=False)
    assert batch["ch1.toy.lengths"].tolist() == [50, 0, 10, 15]


def test_datasets_and_the_exports_have_each_side(calls, tmp_path, small):  # noqa: F811
    right = {key: alone(wave[:, 1]) for key, wave in WAVES.items() if key != "mono"}
    rows = load_dataset(calls)["train"]
    assert dict(zip(rows["__key__"], rows["ch1.toy.npy"], strict=True)) == right | {"mono": None}
    assert "`KEY.chN.toy.npy`" in (calls / "README.md").read_text()

    wdsproc.export(calls, tmp_path / "parquet", format="parquet", codebook_first=True, workers=0)
    assert [row["ch1.tokens"] for row in parquet_rows(tmp_path / "parquet")] == [
        right.get(key) for key in WAVES
    ]
    wdsproc.export(calls, tmp_path / "npy", format="npy", workers=0)
    assert np.load(tmp_path / "npy/ch1.toy/acoustic/call.npy").tolist() == right["call"][1:]

    for form in ("parquet", "megatron", "memmap"):
        options = {"format": form, "template": "audio", "tokenizer": small, "workers": 0}
        with pytest.raises(wdsproc.UsageError, match=r"choose one of ch0\.toy, ch1\.toy, ch2\.toy"):
            wdsproc.export(calls, tmp_path / f"unsure-{form}", **options)
        result = wdsproc.export(calls, tmp_path / f"rows-{form}", streams=["ch1"], **options)
        assert result["left_out"] == {"no_codes": 1}


def test_verify_listen_and_report_take_each_side_and_count_a_call_s_time_once(cli, calls, tmp_path):
    verified = cli("verify", calls, "--codec", TOY, "--json")
    assert (verified.status, verified.json["streams"]["toy"]["clips"]) == (0, 8)

    listen = ("listen", calls, "call", "-o", tmp_path / "side.wav", "--codec", TOY)
    assert "ch0.toy, ch1.toy: choose one with --field" in cli(*listen).err
    assert cli(*listen, "--field", "ch1.toy").status == 0
    wanted = Toy(4).decode(torch.tensor(alone(WAVES["call"][:, 1])))
    assert np.allclose(soundfile.read(tmp_path / "side.wav")[0], wanted, atol=1e-4)

    report = cli("report", calls, "-o", tmp_path / "page.html", "--clips", 4, "--codec", TOY, "--json").json
    assert report["hours"]["speaker"]["s"] * 3600 == pytest.approx(report["audio_seconds"]) == 2
    page = (tmp_path / "page.html").read_text()
    assert report["clips"] == 8 and "stereo" in page and "--sources" not in page


def test_the_stages_give_each_side(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.flac": saved(WAVES["call"])})
    decoded = stages.decode(EACH)(stages.read_shards()([{"url": str(shard)}]))
    (sample,) = stages.to_dicts()(stages.encode(TOY)(decoded))
    found = {f"a.{field}": codes.tolist() for field, codes in sample.items() if field.endswith(".npy")}
    assert found == codes_of("a", WAVES["call"])
