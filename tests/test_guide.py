"""Follows docs/guide.md as it is printed. Only the two models are swapped for tiny ones."""

import re
import shlex
from pathlib import Path

import pytest
import soundfile
import transformers

from devkit.shards import audio
from tests.support.sources import write_files

PAGE = (Path(__file__).parent.parent / "docs/guide.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def tiny_gpt2(name):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))


@pytest.mark.filterwarnings("ignore")
def test_the_guide_leads_from_recordings_to_sound(
    cli, tiny_weights, published_tokenizer, tmp_path, monkeypatch
):
    published_tokenizer("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    recordings = {
        "ann/hello.wav": audio(0.5, 1, format="WAV"),
        "ann/hello.txt": "Hello.",
        "bob/0001.mp3": audio(0.7, 2, format="MP3"),
        "bob/0001.txt": "Good morning.",
    }
    write_files(Path("recordings"), recordings)
    for line in blocks("sh").splitlines():
        _, command, *words = shlex.split(line)
        result = cli(command, *words, "--weights", tiny_weights("mimi"))
        assert result.status == 0, f"{line}\n{result.err}"
    assert "bob" in Path("report.html").read_text()

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", tiny_gpt2)
    names = {}
    exec(blocks("python").replace("max_steps=20", "max_steps=3"), names)

    assert sorted(row["__key__"] for row in names["data"]) == ["ann/hello", "bob/0001"]
    assert names["trainer"].state.global_step == 3
    wave, rate = soundfile.read("said.wav")
    frames = names["template"].codes(names["ids"]).shape[1]
    assert (rate, len(wave)) == (24000, 1920 * frames) and wave.any()
