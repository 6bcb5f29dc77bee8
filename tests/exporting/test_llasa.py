"""What Llasa's trainer opens, and the chat in which it wraps each row."""

# ruff: noqa: F811 - fixtures are imported by name
import json

import numpy as np
import pytest
import transformers

import wdsproc
from devkit.folders import write_folder
from tests.support.rows import small, spoken  # noqa: F401

CHAT = "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}<|eot_id|>{% endfor %}"


def test_all_training_splits_are_train_and_all_validation_splits_are_val(tmp_path):
    splits = ["train-clean-100", "train-other-500", "dev-clean", "dev-other", "test-clean"]
    shards = {f"{split}/0": spoken("mimi", 1, number) for number, split in enumerate(splits)}
    out = tmp_path / "out"
    wdsproc.export(write_folder(tmp_path / "tokens", "mimi", shards), out, format="memmap", template="audio")
    wanted = {"train": [["u0"], ["u1"]], "val": [["u2"], ["u3"]], "test-clean": [["u4"]]}
    assert len(list(out.glob("*.memmap"))) == len(wanted)
    for name, ids in wanted.items():
        lines = (out / f"{name}_samples.jsonl").read_text().splitlines()
        assert [json.loads(line)["id"] for line in lines] == ids
        assert np.load(out / f"{name}_input_ids_shape.npy").tolist() == [len(ids), 2048]
        assert (out / f"{name}_input_ids.memmap").stat().st_size == len(ids) * 2048 * 4


def test_a_prompt_begins_the_row_that_the_trainer_makes_and_no_row_is_cut(small, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small, chat_template=CHAT)
    (tmp_path / "near.yaml").write_text("extends: llasa\nfirst_id: null\nexpects: {}")
    # With its 4 markers and 2 letters, the second row fits 2,048 ids only without the chat.
    samples = [(f"u{frames}", {"text": "Hi"}, np.full((1, frames), 7, np.int32)) for frames in (2, 2040)]
    tokens, out = write_folder(tmp_path / "tokens", "xcodec2", {"0": samples}), tmp_path / "out"
    options = {"format": "memmap", "template": tmp_path / "near.yaml", "tokenizer": tokenizer}
    result = wdsproc.export(tokens, out, **options)
    assert result["left_out"] == {"too_long": 1} and any("--holdout" in note for note in result["notes"])

    template = wdsproc.Template.open(out)
    opening = (
        "<|begin_of_text|>[user] Convert the text to speech:<|TEXT_UNDERSTANDING_START|>Hi"
        "<|TEXT_UNDERSTANDING_END|><|eot_id|>[assistant] <|SPEECH_GENERATION_START|>"
    )
    assert template.tokenizer.decode(template.prompt("Hi")) == opening
    whole = template.prompt("Hi", samples[0][2])
    assert template.tokenizer.decode(whole) == f"{opening}<|s_7|><|s_7|><|SPEECH_GENERATION_END|><|eot_id|>"
    assert template.codes(whole).tolist() == [[7, 7]]
    with pytest.raises(wdsproc.UsageError, match="leave out --pack"):
        wdsproc.export(tokens, tmp_path / "packed", pack=True, **options)
