"""Follows docs/speech_models.md as it is printed, with tiny seeded models and fewer steps."""

import json
import re
import shlex
from pathlib import Path

import pytest
import soundfile
import torch
import transformers

from devkit import seeded
from devkit.models import TINY
from tests.support import speech_models
from tests.support.rows import small, speech  # noqa: F401
from tests.support.sources import write_files
from tests.support.speech_models import stereo, wav

DOCS = Path(__file__).parent.parent / "docs"
SECTIONS = dict(
    re.findall(
        r"^## (\w+)\n(.*?)(?=^## |\Z)", (DOCS / "speech_models.md").read_text(), re.DOTALL | re.MULTILINE
    )
)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def write_recordings(folder, channels):
    files = {}
    for number in range(2):
        files[f"{number}.wav"] = wav(stereo(6000 + 3000 * number, number)[:, :channels], 24000)
        words = [["hi", [0.1, 0.2], "SPEAKER_MAIN"]]
        files[f"{number}.json"] = json.dumps({"text": f"Hi {number}.", "alignments": words})
    write_files(Path(folder), files)


def follow(cli, monkeypatch, title, model, weights, tokenizer=None):
    """Run a section's blocks, check that the model has learnt and spoken, and return the blocks' names."""
    model_class = type(model)
    tables = [part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    before = [table.clone() for table in tables]
    names = {}
    with monkeypatch.context() as patch:
        patch.setattr(model_class, "from_pretrained", lambda name: model)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", SECTIONS[title], re.DOTALL):
            if language == "python":
                exec(
                    block.replace("max_steps=100", "max_steps=2").replace(
                        "=125", "=20" if title == "Dia" else "=2"
                    ),
                    names,
                )
                continue
            for line in block.splitlines():
                _, command, *words = shlex.split(re.sub(r"(?<=--tokenizer )\S+", str(tokenizer), line))
                if command == "tokenize":
                    words += ["--weights", weights, "--workers", "0"]
                result = cli(command, *words)
                assert result.status == 0, f"{line}\n{result.err}"

    assert tables and not any(map(torch.equal, tables, before))
    wave, rate = soundfile.read("said.wav")
    assert rate == names["template"].sample_rate and wave.any()
    saved = json.loads(Path("model/checkpoint-2/config.json").read_text())
    assert saved["architectures"] == [model_class.__name__]
    return names, wave


def test_csm(cli, monkeypatch):
    write_recordings("speech", channels=1)
    weights = seeded.make("mimi", Path("mimi").absolute(), **TINY["mimi"] | {"num_quantizers": 32})
    tokenizer = speech_models.csm_tokenizer(Path("tokenizer"))
    _, wave = follow(cli, monkeypatch, "CSM", speech_models.tiny_csm(None), weights, tokenizer)
    assert len(wave) == 2 * 1920


def test_dia(cli, monkeypatch, tiny_weights):
    write_recordings("speech", channels=1)
    names, wave = follow(cli, monkeypatch, "Dia", speech_models.tiny_dia(), tiny_weights("dac"))
    assert len(wave) == 512 * names["voice"].codes(names["steps"]).shape[1] < 512 * 20


def test_moshi(cli, monkeypatch, tiny_weights):
    write_recordings("calls", channels=2)
    model = speech_models.tiny_moshi(transformers.MimiModel.from_pretrained(tiny_weights("mimi")))
    tokenizer = speech_models.moshi_tokenizer(Path("tokenizer"))
    names, wave = follow(cli, monkeypatch, "Moshi", model, tiny_weights("mimi"), tokenizer)
    assert len(wave) > 1920 * names["opening"].shape[1]
    assert names["trainer"].evaluate(names["rows"])["eval_loss"] > 0


def test_the_loop_over_packed_rows(cli, speech, small):  # noqa: F811
    flags = [
        "--template",
        "tts",
        "--tokenizer",
        small,
        "--length",
        "200",
        "--pack",
        "--where",
        "speaker == 's0'",
    ]
    assert cli("export", speech, "-o", "rows", *flags).status == 0
    config = transformers.GPT2Config(vocab_size=17000, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    before = model.lm_head.weight.clone()
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    exec(
        re.search(r"## Packing.*?```python\n(.*?)```", (DOCS / "templates.md").read_text(), re.DOTALL)[1],
        names,
    )
    assert not names["batch"]["use_cache"] and not torch.equal(before, model.lm_head.weight)
