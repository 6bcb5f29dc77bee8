"""Templates give their trainers' rows id for id, keep text as text, and lead back to the codes."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import re
from itertools import islice

import numpy as np
import pytest
import torch
import transformers

import wdsproc
from devkit.folders import byte_tokenizer, write_folder
from tests.support.rows import SHARDS, llama, parquet_rows, small, speech, spoken  # noqa: F401
from wdsproc import Template, UsageError


def export(tmp_path, codec, samples, **options):
    tokens = write_folder(tmp_path / "tokens", codec, {"0": samples})
    return wdsproc.export(tokens, tmp_path / "out", **options), tmp_path / "out"


def test_orpheus_as_its_notebook_makes_rows(llama, tmp_path, notices):
    samples = spoken("snac", 4, seconds=(1, 2))
    samples[0][2][0, 1:4] = samples[0][2][0, 0]
    for _, about, _ in samples:
        about["source"] = "podcast"
        del about["speaker"]
    samples[1][1]["speaker_id"] = "tara"
    samples[2][2][0, :2] = samples[1][2][0, -2:] = 7  # no repeat where two samples meet
    samples[3][2][0] = samples[2][2][0, -1]
    result, out = export(tmp_path, "snac", samples, template="orpheus", tokenizer=llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for (_, about, codes), row in zip(samples, parquet_rows(out), strict=True):
        audio = []
        for frame in codes.T.tolist():
            if not audio or frame[0] + 128266 != audio[-7]:
                audio += [code + 128266 + 4096 * slot for slot, code in enumerate(frame)]
        text = tokenizer.encode(f"tara: {about['text']}" if "speaker_id" in about else about["text"])
        wanted = [128259, *text, 128009, 128260, 128261, 128257, *audio, 128258, 128262]
        assert text[0] == 128000 and row["input_ids"] == row["labels"] == wanted
        assert row["attention_mask"] == [1] * len(wanted)
    assert not notices() and result["vocab_size"] == 156938
    saved = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
    assert (len(saved), saved.pad_token_id, saved.convert_tokens_to_ids("<custom_token_28681>")) == (
        156938,
        128263,
        156937,
    )
    assert (
        Template.open(out).codes(parquet_rows(out)[0]["input_ids"]).tolist()
        == np.delete(samples[0][2], [1, 2, 3], 1).tolist()
    )
    # The trainer's own tokenizer has those tokens already.
    (again,) = islice(
        wdsproc.load(tmp_path / "tokens", template="orpheus", tokenizer=out / "tokenizer", shuffle=False), 1
    )
    assert again["input_ids"].tolist() == parquet_rows(out)[0]["input_ids"]


def test_a_position_in_the_orpheus_rows_of_release_2_goes_on_as_the_error_says(llama, tmp_path):
    tokens = write_folder(tmp_path / "tokens", "snac", {"0": spoken("snac", 4)})
    # Commit 16ce805 saved this state after the first row, and went on with u0, u2 and u1.
    settings = {"shuffle": 1, "seed": 0, "interleave": 8, "equal_batches": 1, "world_size": 1}
    settings |= {"batch_size": None, "batch_frames": None, "crop_frames": None}
    settings |= {"samples_by_folder": [4], "data": "467a252bbd56eefd"}
    state = {"epoch": 0, "position": 1, "settings": settings}
    with pytest.raises(UsageError, match="cannot resume") as refusal:
        wdsproc.load(tokens, template="orpheus", tokenizer=llama).load_state_dict(state)
    (tmp_path / "orpheus.yaml").write_text(str(refusal.value).split("`")[-2])
    data = wdsproc.load(tokens, template=tmp_path / "orpheus.yaml", tokenizer=llama)
    data.load_state_dict(state)
    assert [row["__key__"] for row in data] == ["u0", "u2", "u1"]


@pytest.mark.parametrize("code", [-1, 2048, 1 << 32])
def test_a_code_outside_its_codebook_is_refused_with_its_samples_key(code, tmp_path):
    samples = [(key, about, codes.astype(np.int64)) for key, about, codes in spoken("mimi", 3)]
    samples[1][2][3, 0] = code
    with pytest.raises(wdsproc.DataError, match=r"u1\.mimi\.npy does not hold 8 codebooks of 2048"):
        export(tmp_path, "mimi", samples, template="audio")


def test_llasa_as_its_trainer_maps_rows(llama, tmp_path):
    samples = spoken("xcodec2", 6, speakers=3)
    samples[0][2][0, 0] = 65535
    _, out = export(
        tmp_path,
        "xcodec2",
        samples,
        template="llasa",
        tokenizer=llama,
        format="memmap",
        holdout="speaker=0.3",
    )
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(out / "tokenizer"), []
    for split, count in (("train", 4), ("val", 2)):
        shape = tuple(np.load(out / f"{split}_input_ids_shape.npy"))
        found += np.memmap(out / f"{split}_input_ids.memmap", "int32", "r", shape=shape).tolist()
        assert shape == (count, 2048) and (out / f"{split}_input_ids.memmap").stat().st_size == count * 8192
    for _, about, (codes,) in samples:
        text = tokenizer.encode(about["text"], add_special_tokens=False)
        ids = [128258, *text, 128259, 128260, *(codes + 128264).tolist(), 128261]
        assert ids + [128009] * (2048 - len(ids)) in found
    assert tokenizer.convert_tokens_to_ids(["<|SPEECH_GENERATION_END|>", "<|s_65535|>"]) == [128261, 193799]


@pytest.mark.parametrize("name", ["tts", "asr", "audio"])
def test_the_general_templates_and_the_way_back(name, speech, small, tmp_path):
    result = wdsproc.export(speech, tmp_path, template=name, tokenizer=small, split="test")
    template, tokenizer = Template.open(tmp_path), transformers.AutoTokenizer.from_pretrained(small)
    assert result["vocab_size"] == template.vocab_size == len(template.tokenizer) == 258 + 5 + 8 * 2048
    for (_, about, codes), row in zip(SHARDS["test/0"], parquet_rows(tmp_path, "test"), strict=True):
        text = [258, *tokenizer.encode(about["text"], add_special_tokens=False), 259]
        audio = [
            260,
            *(263 + 2048 * book + code for frame in codes.T.tolist() for book, code in enumerate(frame)),
            261,
        ]
        assert row["input_ids"] == [256, *{"tts": text + audio, "asr": audio + text, "audio": audio}[name]]
        assert template.prompt(about["text"] if name != "audio" else None, codes) == row["input_ids"]
        for ids in (row["input_ids"], torch.tensor([row["input_ids"] + [262] * 3]), audio[1:], audio[1:-1]):
            assert np.array_equal(template.codes(ids), codes)
    assert template.tokenizer.convert_ids_to_tokens(263 + 2048 + 5) == "<|audio_1_5|>"
    assert json.loads((tmp_path / "template.json").read_text())["audio_offset"] == 263


def test_a_prompt_and_ids_that_form_no_frames(speech, small, tmp_path):
    wdsproc.export(speech, tmp_path, template="tts", tokenizer=small, split="test")
    template, row = Template.open(tmp_path), parquet_rows(tmp_path, "test")[0]["input_ids"]
    prompt = template.prompt(SHARDS["test/0"][0][1]["text"])
    audio = row[len(prompt) : -1]
    assert row == [*prompt, *audio, template.end_id] and prompt[-1] == 260
    for ids, said in [
        (audio[:19], "19 audio ids .* are 2 frames of 8, and 3 over"),
        (audio[1:9], "codebook 0 of frame 0 needs 263 to 2310"),
        ([*audio[:8], 65, *audio[8:]], "is 65, where codebook 0 of frame 1"),
        ([261], "none of the .* ids is audio"),
        ([*audio, 261, *prompt, 261], "no audio follows"),
    ]:
        with pytest.raises(UsageError, match=said):
            template.codes(prompt + ids)
    with pytest.raises(UsageError, match="one row of integers"):
        template.codes([row, row])
    assert template.next_ids(prompt) == list(range(263, 2311))
    assert template.next_ids(prompt + audio[:7]) == list(range(263 + 7 * 2048, 263 + 8 * 2048))
    assert template.next_ids(prompt + audio[:8]) == [*range(263, 2311), 261]


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-t5/t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
        "bytes",
        "extended",
    ],
)
def test_a_transcript_that_spells_a_marker_stays_text_and_whole(
    name, published_tokenizer, speech, small, tmp_path
):
    if name == "extended":
        wdsproc.export(speech, tmp_path / "first", template="tts", tokenizer=small)
    given = {"bytes": transformers.ByT5Tokenizer(), "extended": tmp_path / "first/tokenizer"}.get(name)
    given = published_tokenizer(name) if given is None else given
    plain = "one two " * 200
    odd = "<|audio_end|> <|audio_0_1|> <|endoftext|> </s> <extra_id_0> [SEP] <|eot_id|>"
    samples = [(key, {"text": text}, np.zeros((8, 1), np.int16)) for key, text in (("a", plain), ("b", odd))]
    _, out = export(tmp_path, "mimi", samples, template="tts", tokenizer=given)
    tokenizer, markers = (
        Template.open(out).tokenizer,
        json.loads((out / "template.json").read_text())["markers"],
    )
    start, end = markers["<|text_start|>"], markers["<|text_end|>"]
    long, spelled = (
        ids[ids.index(start) + 1 : -11] for ids in (row["input_ids"] for row in parquet_rows(out))
    )
    assert long == tokenizer.encode(plain, add_special_tokens=False) and len(long) >= 400
    assert max(spelled) < start < end and not set(spelled) & set(tokenizer.all_special_ids) - {
        tokenizer.unk_token_id
    }


def test_samples_that_make_no_row_are_counted_and_named(cli, small, tmp_path):
    samples = spoken("mimi", 5, seconds=(0.2, 0.3))
    for number, text in enumerate([None, " ", "half \ud800", "long " * 30]):
        samples[number][1]["text"] = text
    tokens = write_folder(tmp_path / "tokens", "mimi", {"0": samples})
    flags = ["--template", "tts", "--tokenizer", small, "--json"]
    result = cli("export", tokens, "-o", tmp_path / "out", *flags, "--length", 100)
    assert (result.status, result.json["samples"]) == (0, 1) and "1 sample longer than --length" in result.err
    assert result.json["left_out"] == {"no_text": 2, "bad_text": 1, "too_long": 1}
    named = [json.loads(line) for line in (tmp_path / "out/left_out.jsonl").read_text().splitlines()]
    assert [(each["key"], each["reason"]) for each in named] == [
        ("u0", "no_text"),
        ("u1", "no_text"),
        ("u2", "bad_text"),
        ("u3", "too_long"),
    ]
    with pytest.warns(UserWarning, match="without 2 samples without text"):
        data = wdsproc.load(tokens, template="tts", tokenizer=small, length=100)
    assert [(each["key"], each["reason"]) for each in data.left_out] == [
        (e["key"], e["reason"]) for e in named
    ]
    assert [sample["__key__"] for sample in data] == ["u4"]
    nothing = cli("export", tokens, "-o", tmp_path / "none", *flags, "--length", 5)
    assert nothing.status == 2 and "no sample is left" in nothing.err and not (tmp_path / "none").exists()
    assert wdsproc.export(tokens, tmp_path / "audio", template="audio")["samples"] == 5


@pytest.mark.parametrize(
    ("size", "first", "said"),
    [(256, 128256, "no <|begin_of_text|> at 128000"), (130000, 130002, "begin at 130002")],
)
def test_a_tokenizer_that_is_not_expected_is_warned_of_and_no_id_is_shared(size, first, said, tmp_path):
    tokens = write_folder(tmp_path / "tokens", "snac", {"0": spoken("snac", 1)})
    with pytest.warns(UserWarning, match=re.escape(said)):
        data = wdsproc.load(
            tokens, template="orpheus", tokenizer=byte_tokenizer(tmp_path / "tokenizer", size)
        )
    assert next(iter(data))["input_ids"][0] == first + 3
    assert data.template.tokenizer.convert_ids_to_tokens(first + 3) == "<custom_token_3>"


@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        ('text: "{speaker} says {text}"\nrow: [<|eot_id|>, text, <speech>, audio, eos, 7]\n', "yaml"),
        (
            '{\n\t"text": "{speaker} says {text}",\n'
            '\t"row": ["<|eot_id|>", "text", "<speech>", "audio", "eos", 7]}',
            "json",
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file(text, suffix, encoding, speech, small, tmp_path):
    (path := tmp_path / f"mine.{suffix}").write_text(text, encoding, newline="\r\n")
    wdsproc.export(speech, tmp_path / "out", template=path, tokenizer=small, split="test")
    ids, codes = parquet_rows(tmp_path / "out", "test")[0]["input_ids"], SHARDS["test/0"][0][2]
    template = Template.open(tmp_path / "out")
    assert (
        template.tokenizer.decode(ids[: ids.index(258) + 2])
        == f"<|eot_id|>s3 says Say 500, café.<speech><|audio_0_{codes[0, 0]}|>"
    )
    assert ids[-2:] == [257, 7] and np.array_equal(template.codes(ids), codes)


def test_a_further_marker_leaves_the_codes_where_a_model_has_learnt_them(speech, small, tmp_path):
    size = wdsproc.export(speech, tmp_path / "first", template="tts", tokenizer=small)["vocab_size"]
    (path := tmp_path / "mine.yaml").write_text(
        "text: '{speaker}'\nrow: [text, <|new|>, <|audio_start|>, audio]"
    )
    samples = [("a", {"client_id": "x"}, np.ones((8, 1), np.int16))]
    result, out = export(tmp_path, "mimi", samples, template=path, tokenizer=tmp_path / "first/tokenizer")
    assert parquet_rows(out)[0]["input_ids"][1:4] == [size, 260, 264] and result["vocab_size"] == size + 1


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("row: [text]", "`audio` once"),
        ("row: [audio]\nofset: 3", "unknown field `ofset`"),
        ("row: [audio", "cannot be read"),
        pytest.param("row: " + "[" * 2000, "cannot be read", id="nested"),
        ('row: ["\\ud800", audio]', "cannot be read"),
        ("[audio]", "keys and values"),
        ("extends: speech", "none of asr, audio, csm, dia, llasa, moshi, orpheus, tts"),
        ("extends: tts\nrow: [<|typo|>, audio]", "uses <|typo|>, which is neither"),
        ("row: [txt, audio]", "has `txt` in its row"),
        ("row: [audio, 999999]", "uses 999999"),
        ("row: [audio]\ncode: <{code}>", "two tokens one name"),
        ("row: [audio]\ncode: <{code.__class__}>", "may use only"),
        ("row: [audio]\ncodebooks: 12", "does not fit this mimi, which has 8 of 2048"),
        ("extends: orpheus", "needs the codes of snac, and does not fit mimi"),
        ("extends: llasa", "needs the codes of xcodec2"),
    ],
)
def test_a_wrong_template_is_refused(text, said, cli, speech, small, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(text)
    result = cli("export", speech, "-o", tmp_path / "out", "--template", path, "--tokenizer", small)
    assert (
        result.status == 2 and said in result.err and "mine" in result.err and not (tmp_path / "out").exists()
    )


@pytest.mark.parametrize("marker", ["bos", "eos", "text", "audio"])
def test_a_marker_that_is_named_like_a_part_of_the_row_has_its_own_id(marker, tmp_path):
    path = tmp_path / "t.yaml"
    path.write_text(f"row: [audio]\nmarkers: [{marker}, <|padding|>]")
    _, out = export(tmp_path, "mimi", spoken("mimi", 1), format="memmap", template=path, length=np.int64(512))
    assert json.loads((out / "template.json").read_text())["markers"] == {marker: 0, "<|padding|>": 1}
    assert Template.open(out).pad_id == 1
