"""The later codecs in one job, and then in every command that reads its folder."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

import wdsproc
from devkit.shapes import codec_of
from devkit.shards import audio
from tests.support.tokens import make_tokens, stored

pytestmark = pytest.mark.filterwarnings("ignore")
# Rows, type, frames for 1.1 s, and the rate of the decoder.
EXPECTED = {
    "snac-44": (15, "int16", 16, 44100),
    "dac-24": (4, "int16", 83, 24000),
    "wavtokenizer": (1, "int16", 44, 24000),
    "encodec-32": (4, "int16", 55, 32000),
    "qwen3tts": (4, "int16", 14, 24000),
    "higgs": (4, "int16", 28, 24000),
    "neucodec": (1, "int32", 55, 24000),
    "xcodec2": (1, "int32", 56, 16000),
}
each_model = pytest.mark.parametrize("model", EXPECTED)
MEMBERS = {"a.flac": audio(1.1, 1), "a.txt": b"one", "b.flac": audio(0.9, 2), "b.txt": b"two"}


@pytest.fixture(scope="module")
def settings(tiny_weights):
    saved = {"qwen3tts": str(Path(__file__).parents[1] / "codecs" / "qwen_tts")}
    return {m: wdsproc.CodecSettings(codec_of(m), saved.get(m) or tiny_weights(m)) for m in EXPECTED}


@pytest.fixture(scope="module")
def out(settings, tmp_path_factory):
    return make_tokens(tmp_path_factory.mktemp("every"), {"0": MEMBERS}, list(settings.values()))


def test_verify_and_report(cli, out, tmp_path):
    verified = cli("verify", out, "--json")
    assert verified.status == 0
    assert {name: s["clips"] for name, s in verified.json["streams"].items()} == dict.fromkeys(
        map(codec_of, EXPECTED), 2
    )
    assert cli("report", out, "-o", tmp_path / "r.html", "--clips", 1).status == 0
    page = (tmp_path / "r.html").read_text()
    assert all(f"From {codec_of(model)}" in page for model in EXPECTED) and "no decoder" not in page


@each_model
def test_members_load_export_and_listen(model, cli, out, tmp_path):
    name, (rows, kind, frames, rate) = codec_of(model), EXPECTED[model]
    codes = stored(out, f"{name}.npy")["a"]
    assert (codes.shape, codes.dtype) == ((rows, frames), kind)
    data = wdsproc.load(out, streams=name, shuffle=False)
    assert np.array_equal(next(iter(data))[name], codes) and data.codebooks == rows
    assert cli("export", out, "-o", tmp_path / "p", "--format", "parquet", "--streams", name).status == 0
    (file,) = (tmp_path / "p").rglob("*.parquet")
    assert codes.T.tolist() in pyarrow.parquet.read_table(file).to_pylist()[0].values()
    assert cli("listen", out, "a", "--field", name, "-o", tmp_path / "a.wav").status == 0
    heard = soundfile.info(tmp_path / "a.wav")
    assert heard.samplerate == rate and heard.duration == pytest.approx(1.1, abs=1e-3)


@each_model
def test_one_clip_from_python_gives_the_jobs_tokens(model, out, settings):
    tokenizer = wdsproc.AudioTokenizer(settings[model])
    codes = tokenizer.encode(MEMBERS["b.flac"])
    assert np.array_equal(codes, stored(out, f"{codec_of(model)}.npy")["b"])
    assert tokenizer.sample_rate == EXPECTED[model][3]
    assert len(tokenizer.decode(codes)) / tokenizer.sample_rate == pytest.approx(0.9, abs=0.25)


def test_a_clip_past_the_limit_of_global_attention_is_named_and_pointed_to_cut(cli, settings, tmp_path):
    members = {
        "a.flac": audio(0.5),
        "long.wav": audio(120.01, format="wav"),
        "short.wav": audio(0.01, format="wav"),
    }
    out = make_tokens(tmp_path, {"0": members}, settings["neucodec"])
    (receipt,) = (out / "__wdsproc__" / "receipts").iterdir()
    problems = {problem["key"]: problem for problem in json.loads(receipt.read_text())["problems"]}
    assert {key: each["code"] for key, each in problems.items()} == {
        "long": "too_long_for_model",
        "short": "too_short_for_model",
    }
    assert "at most 120 s: see --cut vad" in problems["long"]["detail"]
