"""`Template.decode` uses the codec, the weights and the codebooks that made the rows."""

import json
import shutil

import numpy as np
import pytest

import wdsproc
from devkit.shards import audio, write_tar
from devkit.toy import TOY
from tests.support.rows import parquet_rows
from wdsproc import CodecSettings, Template, UsageError


def tokenize_and_export(tmp_path, codec):
    shard = write_tar(tmp_path / "0.tar", {"a.flac": audio(0.5)})
    wdsproc.tokenize(shard, tmp_path / "tokens", codec, run=wdsproc.RunSettings(workers=0))
    wdsproc.export(tmp_path / "tokens", tmp_path / "rows", template="audio")
    return parquet_rows(tmp_path / "rows")[0]["input_ids"]


@pytest.mark.parametrize(("name", "settings"), [("mimi", {"codebooks": 3}), ("encodec", {"bandwidth": 3})])
def test_an_export_and_a_reader_give_the_sound_of_the_jobs_own_codec(tiny_weights, tmp_path, name, settings):
    codec = CodecSettings(name, weights=tiny_weights(name), **settings)
    ids = tokenize_and_export(tmp_path, codec)
    tokenizer = wdsproc.AudioTokenizer(codec)
    codes = tokenizer.encode(audio(0.5))
    reader = wdsproc.load(tmp_path / "tokens", template="audio")
    for template in (Template.open(tmp_path / "rows"), reader.template):
        assert np.array_equal(template.decode(ids), tokenizer.decode(codes))
        assert template.sample_rate == tokenizer.sample_rate

    cut_short = ids[:-2]  # This lacks the end marker, and the last code of the last frame.
    assert np.array_equal(template.decode(cut_short), tokenizer.decode(codes[:, :-1]))
    with pytest.raises(UsageError, match="do not form whole frames"):
        template.decode(cut_short, trim=False)


def test_other_weights_are_refused_and_moved_ones_can_be_named(tiny_weights, tmp_path):
    weights = shutil.copytree(tiny_weights("mimi"), tmp_path / "weights")
    ids = tokenize_and_export(tmp_path, CodecSettings("mimi", weights=str(weights)))
    wanted = Template.open(tmp_path / "rows").decode(ids)
    with (weights / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.float32(0.123).tobytes())
    template = Template.open(tmp_path / "rows")
    with pytest.raises(UsageError, match="did not make these codes"):
        template.decode(ids)
    assert np.array_equal(template.decode(ids, codec=CodecSettings(weights=tiny_weights("mimi"))), wanted)
    assert np.array_equal(template.decode(ids), wanted)


def test_an_export_does_not_decide_what_code_is_imported(tmp_path):
    ids = tokenize_and_export(tmp_path, TOY)
    with pytest.raises(UsageError, match=f"if you trust it, pass codec='{TOY}'"):
        Template.open(tmp_path / "rows").decode(ids)


def test_codes_without_a_recipe_need_their_codec_named(tiny_weights, tmp_path):
    ids = tokenize_and_export(tmp_path, CodecSettings(weights=tiny_weights("mimi")))
    wanted = Template.open(tmp_path / "rows").decode(ids)
    path = tmp_path / "rows/template.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"recipe": None, "weights": None}))
    template = Template.open(tmp_path / "rows")
    with pytest.raises(UsageError, match="name it with codec="):
        template.decode(ids)
    assert np.array_equal(template.decode(ids, codec=CodecSettings(weights=tiny_weights("mimi"))), wanted)
