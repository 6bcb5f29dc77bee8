"""`--format cosyvoice`, read as CosyVoice's trainer reads it (`dataset/processor.py` at ace7c47)."""

# ruff: noqa: F811 - fixtures are imported by name
import io
import json
import math
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

import wdsproc
from devkit.seeded import make
from devkit.shapes import SMALL
from devkit.shards import audio, write_tar
from tests.support.cluster import site  # noqa: F401
from tests.support.listed import assert_ranks_give_the_same_bytes, files, left_out
from tests.support.rows import small, small_parts  # noqa: F401
from wdsproc.tar.writer import npy_bytes

pytestmark = pytest.mark.usefixtures("small_parts")
V2 = "tests.support.listed:load_v2"
V3 = "tests.support.listed:load_v3"
COLUMNS = ["utt", "audio_data", "wav", "text", "spk", "speech_token"]


def said(key, seconds=1.0, rate=16000, seed=0, **fields):
    """Return the members of one sample."""
    document = json.dumps({"text": f"Say {key}."} | fields).encode()
    return {f"{key}.flac": audio(seconds, seed, rate), f"{key}.json": document}


@pytest.fixture
def tokenized(cli, tmp_path):
    """Tokenizes a shard for each set of members. The shards lie in `NAME-source`."""

    def tokenize(*shards, flags=(), codec=V2, name="tokens"):
        paths = [write_tar(tmp_path / f"{name}-source/{n}.tar", members) for n, members in enumerate(shards)]
        result = cli("tokenize", *paths, "-o", tmp_path / name, "--codec", codec, "--workers", 0, *flags)
        assert result.status == 0, result.err
        return tmp_path / name

    return tokenize


def export(tokens, out, **options):
    return wdsproc.export(tokens, out, format="cosyvoice", workers=0, **options)


def read_as_trainer(out, split="train"):
    """Return the rows with their sound, and check that the trainer would take each as it is."""
    rows = []
    for path in (out / split / "data.list").read_text().splitlines():
        rows += pyarrow.parquet.read_table(path).to_pylist()
    for row in rows:
        row["wave"], row["rate"] = soundfile.read(io.BytesIO(row["audio_data"]), dtype="float32")
        assert row["rate"] >= 16000 and 1 <= len(row["wave"]) / row["rate"] <= 30
        # It resamples to 24 kHz and pads to whole frames, and its flow model needs a token for each.
        resampled = math.ceil(len(row["wave"]) * 24000 / row["rate"])
        assert math.ceil(resampled / 960) == len(row["speech_token"])
    return rows


def assert_own_sound_and_tokens(rows, tokens, **options):
    waves = {key: (wave, rate) for key, wave, rate in wdsproc.recordings(tokens, **options)}
    assert sorted(row["utt"] for row in rows) == sorted(waves)
    for row in rows:
        wave, rate = waves[row["utt"]]
        assert row["rate"] == rate and 0 <= len(wave) - len(row["wave"]) < rate / 100
        scaled = wave[: len(row["wave"])] / max(np.abs(wave).max(), 1)
        np.testing.assert_allclose(row["wave"], scaled, atol=2**-22)


def encode(values, rate, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, values, rate, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("keep_audio", [False, True])
def test_rows_have_their_own_sound_text_speaker_and_tokens(keep_audio, tokenized, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, (30000, 2))
    members = said("plain", speaker=7, text=" Two\n lines. ") | said("rest", 1.205, seed=1)
    members |= said("odd_rate", 1.203, rate=22051) | said("whole_frame", 1.22, rate=44100)
    members |= {"stereo.flac": encode(noise, 24000, format="FLAC"), "stereo.txt": b"Both sides."}
    members |= {"loud.wav": encode(2 * noise[:, 0], 24000, format="WAV", subtype="FLOAT"), "loud.txt": b"Ow!"}
    tokens = tokenized(members, flags=["--keep-audio"] * keep_audio)
    if keep_audio:
        (tmp_path / "tokens-source/0.tar").unlink()
    result = export(tokens, tmp_path / "out")
    rows = read_as_trainer(tmp_path / "out")
    assert_own_sound_and_tokens(rows, tokens)
    stored = {sample["__key__"]: sample["s3"] for sample in wdsproc.load(tokens)}
    assert all(row["speech_token"] == stored[row["utt"]][0].tolist() for row in rows)
    assert list(rows[0])[:-2] == COLUMNS
    assert (rows[0]["text"], rows[0]["spk"], rows[1]["spk"]) == ("Two lines.", "7", "rest")
    assert soundfile.info(io.BytesIO(rows[0]["audio_data"])).subtype == "PCM_16"
    assert "these tokens fit only CosyVoice 2" in result["notes"]


@pytest.mark.parametrize(("version", "more_columns"), [(2, []), (3, ["instruct"])])
def test_the_codec_itself_gives_a_token_for_each_frame(version, more_columns, tokenized, tmp_path):
    weights = make("s3", tmp_path / "weights", version=version, **SMALL["s3"])
    members = {}
    for rest in (0, 1, 159, 160, 639):
        members |= said(f"rest{rest}", seconds=1 + rest / 16000, seed=rest)
    tokens = tokenized(members | said("cd", 1.009, rate=44100), codec="s3", flags=["--weights", weights])
    export(tokens, tmp_path / "out")
    rows = read_as_trainer(tmp_path / "out")
    assert_own_sound_and_tokens(rows, tokens)
    assert [len(row["wave"]) for row in rows] == [16000, 16000, 16000, 16160, 16639, 44100]
    assert list(rows[0])[:-2] == COLUMNS + more_columns


def test_pieces_and_channels_of_a_corpus_come_as_they_were_cut(cli, tmp_path):
    call = np.random.default_rng(0).integers(-9000, 9000, (64000, 2), np.int16)
    (tmp_path / "call.flac").write_bytes(encode(call, 16000, format="FLAC"))
    table = [
        {"audio": "call.flac", "id": "late", "text": "Bye.", "start": 2.0, "end": 4.0, "channel": 1},
        {"audio": "call.flac", "id": "early", "text": "Hello.", "start": 0.5, "end": 1.5, "channel": 0},
    ]
    (tmp_path / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    words = ["tokenize", tmp_path / "table.jsonl", "-o", tmp_path / "tokens", "--codec", V2, "--workers", 0]
    assert cli(*words).status == 0
    export(tmp_path / "tokens", tmp_path / "out")
    waves = {row["text"]: row["wave"] * 32768 for row in read_as_trainer(tmp_path / "out")}
    assert np.array_equal(waves["Bye."], call[32000:, 1])
    assert np.array_equal(waves["Hello."], call[8000:24000, 0])


def test_the_stream_chooses_the_recording(tokenized, tmp_path):
    members = {"a.en.flac": audio(1.0), "a.en.txt": b"Yes.", "a.fr.flac": audio(2.0, 1), "a.fr.txt": b"Oui."}
    tokens = tokenized(members)
    export(tokens, tmp_path / "out", streams=["fr"])
    rows = read_as_trainer(tmp_path / "out")
    assert rows[0]["text"] == "Oui."
    assert_own_sound_and_tokens(rows, tokens, field="fr")


def test_one_channel_of_a_call_has_only_its_own_sound(tokenized, tmp_path):
    call = np.random.default_rng(0).integers(-9000, 9000, (16000, 2), np.int16)
    members = {"a.flac": encode(call, 16000, format="FLAC"), "a.ch0.txt": b"Hello?", "a.ch1.txt": b"Hi."}
    export(tokenized(members, flags=["--channels", "each"]), tmp_path / "out", streams=["ch1"])
    (row,) = read_as_trainer(tmp_path / "out")
    assert row["text"] == "Hi." and np.array_equal(row["wave"] * 32768, call[:, 1])


def test_a_changed_source_stops_the_export_and_a_moved_one_can_be_named(cli, tokenized, tmp_path):
    words = ["export", tokenized(said("a")), "-o", tmp_path / "out", "--format", "cosyvoice"]
    (tmp_path / "tokens-source").rename(tmp_path / "moved")
    write_tar(tmp_path / "tokens-source/0.tar", said("a", seed=5))
    refused = cli(*words)
    assert refused.status == 1 and "another sound" in refused.err and "--sources" in refused.err
    assert not (tmp_path / "out").exists()
    assert cli(*words, "--sources", tmp_path / "moved/0.tar").status == 0
    assert_own_sound_and_tokens(read_as_trainer(tmp_path / "out"), words[1], sources=tmp_path / "moved/0.tar")


def test_what_the_trainer_would_drop_is_named_and_has_no_share_in_a_mix(tokenized, tmp_path):
    dropped = said("short", 0.99) | said("phone", rate=8000) | said("mute", text="") | said("long", 30.1)
    dropped |= (
        said("wordy", 3, text="a " * 201) | said("rushed", text="a " * 101) | said("slow", 21, text="Hm")
    )
    few = tokenized(said("kept") | dropped, name="few")
    many = tokenized(*[said(f"u{n}", seed=n) for n in range(5)], name="many")
    export([few, many], tmp_path / "out", mix=[1, 1])
    names = Counter(row["utt"] for row in read_as_trainer(tmp_path / "out"))
    assert names["kept"] == 3 and names.total() == 6
    assert left_out(tmp_path / "out") == {
        "short": "too_short_for_trainer",
        "phone": "low_sample_rate",
        "mute": "no_text",
        "long": "too_long_for_trainer",
        "wordy": "text_too_long",
        "rushed": "text_too_long",
        "slow": "text_too_short",
    }


def test_a_text_that_may_be_too_long_needs_the_tokenizer(small, tokenized, tmp_path):
    tokens = tokenized(said("fits", 3, text="7" * 200) | said("over", 3, text="7" * 201))
    with pytest.raises(wdsproc.UsageError, match="text of over may have more than the 200 .*--tokenizer"):
        export(tokens, tmp_path / "out")
    assert export(tokens, tmp_path / "out", tokenizer=small)["samples"] == 1
    assert left_out(tmp_path / "out") == {"over": "text_too_long"}


def test_version_3_has_an_instruction_with_its_marker(tokenized, tmp_path):
    members = said("a") | said("b", instruct="Whisper.") | said("c", instruct="Shout.<|endofprompt|>")
    export(tokenized(members, codec=V3), tmp_path / "out")
    instructions = [row["instruct"] for row in read_as_trainer(tmp_path / "out")]
    assert instructions == [
        f"{text}<|endofprompt|>" for text in ("You are a helpful assistant.", "Whisper.", "Shout.")
    ]


def test_embeddings_come_from_json_arrays_and_tables_and_are_averaged_by_speaker(tokenized, tmp_path):
    first = said("json", speaker="x", utt_embedding=[1] * 192) | said("alone", utt_embedding=[9] * 192)
    first |= said("dropped", 0.5, speaker="x", utt_embedding=[50] * 192)
    second = said("array", speaker="x") | {"array.utt_embedding.npy": npy_bytes(np.full((1, 192), 2.0))}
    second |= said("table", speaker="x")
    second |= said("stated", speaker="y", utt_embedding=[4] * 192, spk_embedding=[5] * 192)
    tokens = tokenized(first, second)
    other = tokenized(said("namesake", speaker="x", utt_embedding=[7] * 192), name="other")
    with pytest.raises(wdsproc.UsageError, match="json has a utt_embedding and table has none"):
        export(tokens, tmp_path / "out")
    (tmp_path / "voices.csv").write_text(f'key,utt_embedding\ntable,"{[6] * 192}"\n')
    export([tokens, other], tmp_path / "out", metadata=tmp_path / "voices.csv")
    found = {
        row["utt"]: (row["utt_embedding"], row["spk_embedding"]) for row in read_as_trainer(tmp_path / "out")
    }
    wanted = {
        "json": (1, 3),
        "array": (2, 3),
        "table": (6, 3),
        "alone": (9, 9),
        "stated": (4, 5),
        "namesake": (7, 7),
    }
    assert found == {key: ([own] * 192, [mean] * 192) for key, (own, mean) in wanted.items()}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"utt_embedding": [1] * 256}, "not a list of 192 finite numbers"),
        ({"utt_embedding": [None] * 192}, "not a list of 192 finite numbers"),
        ({"utt_embedding": "voice.pt"}, "not a list of 192 finite numbers"),
        ({"spk_embedding": [1] * 192}, "needs both or neither"),
    ],
)
def test_an_embedding_that_the_trainer_cannot_use_is_refused(fields, message, tokenized, tmp_path):
    with pytest.raises(wdsproc.UsageError, match=message):
        export(tokenized(said("a", **fields)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_files_have_1000_rows_unless_more_files_are_asked_for(tokenized, tmp_path):
    sound = encode(np.full(16000, 0.25), 16000, format="FLAC")
    members = {}
    for number in range(1001):
        members |= {f"{number}.flac": sound, f"{number}.txt": b"Hello."}
    tokens = tokenized(members)
    out = tmp_path / "out"

    def count_rows():
        return {path.name: pyarrow.parquet.read_metadata(path).num_rows for path in out.glob("train/*.tar")}

    export(tokens, out)
    assert count_rows() == {"parquet_000000000.tar": 1000, "parquet_000000001.tar": 1}
    (tmp_path / "few.csv").write_text("key,chosen\n" + "".join(f"{n},1\n" for n in range(8)))
    export(tokens, out, metadata=tmp_path / "few.csv", where="chosen == 1", parts=4, overwrite=True)
    assert list(count_rows().values()) == [2] * 4
    before = files(out)
    (out / "train/parquet_000000009.tar").touch()
    with pytest.raises(wdsproc.UsageError, match="parquet_000000009.tar"):
        export(tokens, out, metadata=tmp_path / "few.csv", where="chosen == 1", overwrite=True)
    assert files(out) == before | {"train/parquet_000000009.tar": b""}


def test_ranks_give_the_same_bytes(cli, site, tokenized):
    shards = []
    for n in range(4):
        shards.append({})
        for speaker in range(7):
            fields = {"speaker": f"s{speaker}", "utt_embedding": [0.1 * n + speaker] * 192}
            shards[-1] |= said(f"u{n}-{speaker}", seed=7 * n + speaker, **fields)
    words = ["export", tokenized(*shards), "--format", "cosyvoice", "--holdout", "speaker=0.4"]
    assert_ranks_give_the_same_bytes(cli, site, words)
    train = {row["spk"] for row in read_as_trainer(site.out)}
    held = {row["spk"] for row in read_as_trainer(site.out, "validation")}
    assert held and not train & held and len(train | held) == 7
