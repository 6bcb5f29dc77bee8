"""Runs the commands of docs/recipes.md. Only the codec, its weights, the bucket and `--length` are ours."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import wdsproc
from devkit.s3 import s3  # noqa: F401
from devkit.shards import array, audio, read_tar, tar_bytes
from devkit.toy import TOY, Toy
from tests.support import corpora
from tests.support.rows import assert_as_if_alone
from tests.support.sources import load_dataset, write_codes, write_files, write_parquet, write_zip

PAGE = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]*)\n(?:(?!^## ).)*?```sh\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
COMMANDS = dict(re.findall(r"^\| (.*) \| `wdsproc (.*)` \|$", PAGE, re.MULTILINE))
MAKERS = {
    "LibriSpeech": corpora.librispeech,
    "LibriSpeech, a part in its archive": corpora.librispeech_archive,
    "LibriTTS": corpora.libritts,
    "LJSpeech": corpora.ljspeech,
    "Common Voice": corpora.common_voice,
    "MLS": corpora.mls,
    "Kaldi": corpora.kaldi,
    "NeMo": corpora.nemo,
    "lhotse": corpora.lhotse,
    "LibriHeavy": corpora.libriheavy,
    "GigaSpeech": corpora.gigaspeech,
    "Parquet": corpora.parquet,
    "`save_to_disk`": corpora.saved_to_disk,
    "fairseq": corpora.fairseq,
    "Emilia": corpora.emilia,
    "LAION-Audio-300M": corpora.laion,
    "NeMo, tarred": corpora.nemo_tarred,
    "lhotse Shar": corpora.shar,
    "YODAS2": corpora.yodas2,
}


@pytest.fixture
def follow(cli, tiny_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(title, codec=None, bucket=""):
        for line in RECIPES[title].replace("s3://my-bucket", bucket).replace("1024", "128").splitlines():
            program, command, *words = shlex.split(line)
            words += ["--weights", tiny_weights(codec)] if command in ("tokenize", "kmeans") else []
            result = cli(command, *words)
            assert (program, result.status) == ("wdsproc", 0), f"{line}\n{result.err}"

    return run


def stored(folder, name):
    return array(read_tar(Path(folder, "000000.tar"))[name])


def test_the_page_has_no_command_that_is_not_run_here():
    assert len(RECIPES) == PAGE.count("```sh") == 6


@pytest.mark.parametrize("corpus", COMMANDS)
def test_a_corpus_gives_each_utterance_its_sound_text_speaker_and_split(cli, tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    wanted, words = MAKERS[corpus](), shlex.split(COMMANDS[corpus])
    for again in (False, True):
        result = cli(*words, "--codec", TOY, "--json")
        assert result.status == 0 and (not again or result.json["run"]["shards"] == 0), result.err
    assert cli("verify", "tokens", "--codec", TOY).status == 0
    assert len(wdsproc.load("tokens", split=None)) == len(wanted)
    for text, (wave, speaker, split) in wanted.items():
        (sample,) = (each for each in wdsproc.load("tokens", split=split) if each["text"] == text)
        (codes,) = Toy(4).encode([torch.from_numpy(wave.mean(1, dtype="float32") / 32768)])
        assert torch.equal(sample[next(name for name in sample if name.endswith("toy"))], codes), text
        assert (
            next(
                (
                    sample["json"][key]
                    for key in ("speaker", "speaker_id", "client_id")
                    if key in sample["json"]
                ),
                None,
            )
            == speaker
        )
        if not split.startswith("train") and any(each[2].startswith("train") for each in wanted.values()):
            assert text not in [each["text"] for each in wdsproc.load("tokens")]


@pytest.mark.filterwarnings("ignore")
def test_a_corpus_to_a_language_model_and_back(follow, published_tokenizer, monkeypatch):
    title = "A corpus to a language model, and back to sound"
    published_tokenizer("openai-community/gpt2")
    corpora.librispeech()
    follow(title, "mimi")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    code, made = re.search(rf"{title}.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], {}
    exec(code, made)
    losses = [entry["loss"] for entry in made["trainer"].state.log_history if "loss" in entry]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 1
    trainer = made["trainer"]
    batch = next(iter(trainer.get_train_dataloader()))
    (row,) = (row for row in trainer.train_dataset if row["input_ids"] == batch["input_ids"][0].tolist())
    logits = trainer.model.eval()(**batch).logits[0]
    assert_as_if_alone(trainer.model, batch["input_ids"][0], row["seq_lengths"], logits)
    wave, rate = soundfile.read("said.wav")
    assert rate == 24000 and len(wave) == 1920 * made["template"].codes(made["ids"]).shape[1] and wave.any()


def test_wavs_to_pheme(follow):
    write_files(
        Path("wavs"), {"a.wav": audio(0.4, 1, format="WAV"), "b.wav": audio(format="WAV"), "a.txt": "hi"}
    )
    follow("A folder of WAVs to Pheme files", "speechtokenizer")
    semantic, acoustic = np.load("pheme/semantic/a.npy"), np.load("pheme/acoustic/a.npy")
    assert (semantic.shape, acoustic.shape, acoustic.dtype) == ((20,), (7, 20), np.int64)
    assert np.array_equal(np.vstack([semantic, acoustic]), stored("tokens", "a.speechtokenizer.npy"))


def test_fairseq_table_to_features_and_units(follow):
    clips = {
        f"u{n}": audio(0.01 if n == 1 else 1 + n / 10, n) for n in range(5)
    }  # u1 is too short for HuBERT
    entries = write_zip(Path("covost/flac.zip"), {f"{name}.flac": data for name, data in clips.items()})
    rows = "".join(f'{name}\t{entries[f"{name}.flac"]}\t1\t"So, he said\n' for name in clips)
    Path("covost/train.tsv").write_text(f"id\taudio\tn_frames\ttgt_text\n{rows}")
    follow("A zipped fairseq table to HuBERT features and units", "hubert")
    features, units = Path("fairseq/features"), Path("fairseq/units")
    assert (features / "train_1_2.ids").read_text().split() == ["u3", "u4"]
    wanted = [stored("features", f"{name}.hubert.npy") for name in ("u3", "u4")]
    assert (features / "train_1_2.len").read_text().split() == [str(len(each)) for each in wanted]
    assert np.array_equal(np.load(features / "train_1_2.npy"), np.concatenate(wanted))
    ids, labels = ((units / f"train_0_1.{kind}").read_text().splitlines() for kind in ("ids", "km"))
    assert ids == ["u0", "u2", "u3", "u4"]
    assert labels == [" ".join(map(str, stored("units", f"{name}.hubert_units.npy")[0])) for name in ids]
    assert len((units / "dict.km.txt").read_text().splitlines()) == 100


def test_parallel_speech_to_a_dataset(follow):
    rows = [
        {"enA.audio": {"bytes": audio(0.2, n), "path": None}, "enA.url": "u", "enA.duration_start": 1.5}
        | {"jaA.audio": {"bytes": audio(0.4, 9 - n, format="WAV"), "path": "j.wav"}}
        for n in range(2)
    ]
    write_parquet(Path("parallel/train-00000-of-00001.parquet"), rows)
    follow("Parallel speech in parquet to an EnCodec dataset", "encodec")
    codes = {side: stored("tokens", f"1.{side}.audio.encodec.npy") for side in ("enA", "jaA")}
    assert codes["jaA"].shape == (8, 30)
    assert load_dataset(Path("dataset").absolute())["train"][1] == {
        "id": "1",
        "length": 15,
        "enA.duration_start": 1.5,
        **{f"{side}.audio.tokens": each.T.tolist() for side, each in codes.items()},
    }


def test_codes_to_a_dataset(follow):
    made = write_codes(Path("codes"), {"a": 5, "b.1": 7})["b.1"]
    follow("`.pt` codes to a dataset")
    dataset = load_dataset(Path("dataset").absolute())["train"]
    assert dataset[1] == {
        "id": "b.1",
        "length": 7,
        "original_key": "b.1",
        "acoustic_tokens": made["acoustic_codes"].T.tolist(),
        "semantic_tokens": made["semantic_codes"][:, None].tolist(),
        "flame_tokens": made["flame_codes"][:, None].tolist(),
    }
    assert dataset.features["flame_tokens"].feature.feature.dtype == "int16"


def test_laion_on_s3(follow, s3):  # noqa: F811
    text = json.dumps({"text": ["a dog", "barking"]}).encode()
    s3.put("laion/train/0.tar", tar_bytes({"1.flac": audio(0.3, rate=48000), "1.json": text}))
    follow("LAION shards on S3, checked and tokenized", "mimi", s3.url)
    assert s3.tars("tokens").keys() == {"train/0.tar"}
    members = read_tar(write_files(Path("copy"), s3.tars("tokens")) / "train/0.tar")
    assert (array(members["1.mimi.npy"]).shape, array(members["1.clip.npy"]).shape) == ((8, 4), (2, 77))
    wdsproc.export(s3 / "tokens", "pheme", format="npy", split="train")
    assert np.array_equal(np.load("pheme/acoustic/1.npy"), array(members["1.mimi.npy"])[1:])
