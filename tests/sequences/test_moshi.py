"""The rows of `moshi`: its stream of text, and its loss and predictions in transformers' model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import wdsproc
from tests.support.rows import parquet_rows, speech  # noqa: F401
from tests.support.speech_models import (
    fit,
    moshi_tokenizer,
    stereo,
    stored_sample,
    tiny_moshi,
    tokenize_waves,
)
from wdsproc import CodecSettings, Template, UsageError
from wdsproc.sequences.rows import Passage

MAIN = "SPEAKER_MAIN"
SPACE, HI, YOU, THE, RE = range(260, 265)
CALLS = [
    (stereo(1920 * 9 + 7, 1), {"alignments": [["hi", [0.1, 0.3], MAIN], ["there", [0.42, 0.7], MAIN]]}),
    (stereo(1920 * 5, 2), {"words": [{"word": " you", "start": 0.2, "end": 0.3}]}),
    (stereo(1920, 3)[:, 0], {"alignments": []}),
    (stereo(1920, 4), {"text": "No times."}),
]


@pytest.fixture(scope="module")
def moshi(tmp_path_factory, tiny_weights):
    folder = tmp_path_factory.mktemp("moshi")
    tokenizer = moshi_tokenizer(folder)
    codec = CodecSettings("mimi", weights=tiny_weights("mimi"))
    tokens = tokenize_waves(folder, CALLS, 24000, codec, channels="each")
    wdsproc.export(tokens, folder / "rows", template="moshi", tokenizer=tokenizer)
    template = Template.open(folder / "rows")
    mimi = transformers.MimiModel.from_pretrained(tiny_weights("mimi"))
    return SimpleNamespace(
        folder=folder,
        tokens=tokens,
        tokenizer=tokenizer,
        rows=parquet_rows(folder / "rows"),
        template=template,
        theirs=tiny_moshi(mimi),
        ours=template.prepare_model(tiny_moshi(mimi)),
        maker=fit(tokens, "moshi", tokenizer),
    )


pytestmark = pytest.mark.filterwarnings("ignore:.*is read without")


def text_stream(maker, metadata, frames=10):
    """Return the text of a call's row, or why it has none. Each frame lasts 0.08 s."""
    codes = np.zeros((8, frames), np.int16)
    sample = stored_sample(metadata, **{"ch0.mimi": codes, "ch1.mimi": codes})
    (row,) = maker.encode([Passage([sample])], ["text"])
    (size,) = maker.measure([sample], ["text"])
    if isinstance(row, str):
        assert size == row
        return row
    assert size.length == row.length == frames
    return row.arrays["codes"][0].tolist()


def test_rows_give_the_loss_of_the_waveforms_and_the_others_are_named(moshi):
    texts = [[0, HI, 3, 3, 0, THE, RE, 3, 3, 3], [3, 0, YOU, 3, 3]]
    for row, text, (wave, _) in zip(moshi.rows, texts, CALLS[:2], strict=True):
        left, right = torch.from_numpy(wave.T.copy())[:, None, None]
        text_ids = torch.tensor([text])
        own_codes = moshi.theirs.audio_encoder.encode(left, num_quantizers=8).audio_codes
        wanted = moshi.theirs(
            text_ids,
            moshi_input_values=left,
            user_input_values=right,
            text_labels=text_ids,
            audio_labels=own_codes,
        )
        codes = moshi.template.collate([row])["codes"]
        output = moshi.ours(
            codes[:, 0],
            moshi_audio_codes=codes[:, 1:9],
            user_audio_codes=codes[:, 9:],
            text_labels=codes[:, 0],
            audio_labels=codes[:, 1:9],
        )
        torch.testing.assert_close(output.loss, wanted.loss)
        assert np.array_equal(moshi.template.codes(codes), own_codes[0])

    left_out = map(json.loads, (moshi.folder / "rows/left_out.jsonl").read_text().splitlines())
    assert {each["key"]: each["reason"] for each in left_out} == {"2": "no_codes", "3": "no_word_times"}


def test_training_predicts_what_generate_does(moshi):
    call = torch.tensor(moshi.rows[0]["codes"])
    output = moshi.theirs.generate(**moshi.template.prompt(codes=call[:, :6]), max_new_tokens=3)
    prepared_output = moshi.ours.generate(**moshi.template.prompt(codes=call[:, :6]), max_new_tokens=3)
    assert torch.equal(output.audio_codes, prepared_output.audio_codes)
    own_codes = torch.from_numpy(moshi.template.codes(output))
    assert torch.equal(own_codes[:, :5], call[1:9, :5])

    # `generate` has chosen steps 6 and 7, while the user was silent. Step 7 has frame 6 of the later books.
    continued = call[:, :8].clone()
    continued[0, 6:] = output.sequences[0, -3:-1]
    continued[1:9] = own_codes[:, :8]
    continued[9:, 6:] = moshi.theirs.audio_encoder.encode(torch.zeros(1, 1, 1920)).audio_codes[0]
    predicted = moshi.ours(codes=continued[None])
    assert torch.equal(predicted.logits[0, 6:].argmax(1), continued[0, 6:])
    assert predicted.audio_logits[7].argmax(1).tolist() == [continued[1, 7], *continued[2:9, 6]]
    assert moshi.template.codes(moshi.ours.generate(**moshi.template.prompt(), max_new_tokens=3)).size


def test_padding_changes_no_loss_and_both_decoders_learn(moshi):
    batch = moshi.template.collate(moshi.rows)
    assert batch["codes"].shape == (2, 17, 10) and (batch["codes"][1, :, 5:] == -1).all()
    alone = moshi.ours(**moshi.template.collate(moshi.rows[1:]))
    padded = moshi.ours(codes=batch["codes"][1:])
    torch.testing.assert_close(padded.loss, alone.loss)

    tables = [moshi.ours.embed_tokens[15].weight, moshi.ours.depth_decoder.text_embed_tokens.weight]
    assert all(gradient.any() for gradient in torch.autograd.grad(moshi.ours(**batch).loss, tables))


def words(*entries, **more):
    return [{"word": text, "start": start, "end": end} | more for text, start, end in entries]


HI_AT_2 = [3, 0, HI, 3, 3, 3, 3, 3, 3, 3]
SILENT = [3] * 10
HI_WORDS = words(("hi", 0.2, 0.3))
PIECE = {"recording": "call", "start": 50.0, "end": 50.8}


@pytest.mark.parametrize(
    ("metadata", "wanted"),
    [
        ({"alignments": [["you", [0.0, 0.1], "OTHER"], ["hi", [0.2, 0.3], MAIN]]}, HI_AT_2),
        ({"alignments": '[["hi", [0.2, 0.3], "SPEAKER_MAIN"]]'}, HI_AT_2),
        ({"word_segments": HI_WORDS}, HI_AT_2),
        ({"segments": [{"words": []}, {"words": HI_WORDS}]}, HI_AT_2),
        ({"chunks": [{"text": " hi", "timestamp": [0.2, None]}]}, HI_AT_2),
        ({"words": words(("hi", 0.2, 0.3), channel=0) + words(("you", 0, 0.1), channel=1)}, HI_AT_2),
        ({"words": words(("hi", 0.2, 0.3), speaker="SPEAKER_00")}, HI_AT_2),
        ({"words": []}, SILENT),
        # The next word and the end cut a word short, and a word of no duration is dropped.
        (
            {"words": words(("there", 0.75, 0.8), ("there", 0, 0.1), ("you", 0.1, 0.2), ("hi", 0.4, 0.4))},
            [THE, YOU, 3, 3, 3, 3, 3, 3, 0, THE],
        ),
        (PIECE | {"words": words(("you", 1, 2), ("hi", 50.2, 50.3), ("you", 50.8, 51))}, HI_AT_2),
        (PIECE | {"words": words(("you", 49, 50.1), ("hi", 49.5, 50.5))}, [HI, *SILENT[1:]]),
        (PIECE | {"words": HI_WORDS}, "unclear_times"),
        (PIECE | {"words": words(("hi", 0.2, 0.3), ("you", 29, 30))}, "unclear_times"),
        (PIECE | {"words": HI_WORDS, "times_from": "piece"}, HI_AT_2),
        (PIECE | {"words": HI_WORDS, "times_from": "recording"}, SILENT),
        (PIECE | {"words": words(("hi", 50.2, 50.3)), "times_from": "piece"}, "bad_word_times"),
        (PIECE | {"words": words(("hi", 200, 300))}, "bad_word_times"),
        ({"words": words(("hi", 2, 3))}, "bad_word_times"),
        ({"words": [{"word": "1984"}]}, "bad_word_times"),
        ({"words": words(("\ud800", 0.2, 0.3))}, "bad_text"),
        ({"words": 12}, "no_word_times"),
        ({"segments": [{"text": "hi", "start": 0, "end": 1}]}, "no_word_times"),
        ({"chunks": [{"text": "a whole phrase", "timestamp": [0, 1]}]}, "no_word_times"),
        ({"alignments": [["hi", [0.2, 0.3], "SPEAKER_00"]]}, "unclear_speaker"),
        ({"words": words(("hi", 0, 1), speaker="a") + words(("you", 0, 1), speaker="b")}, "unclear_speaker"),
    ],
)
def test_words_are_placed_or_the_call_is_left_out(moshi, metadata, wanted):
    assert text_stream(moshi.maker, metadata) == wanted


def test_the_pieces_of_a_call_each_get_their_own_words(moshi, tiny_weights, tmp_path):
    alignments = [["you", [0.1, 0.2], MAIN], ["hi", [2.2, 2.3], MAIN]]
    pieces = [{"key": "a", "start": 0, "end": 0.8}, {"key": "b", "start": 2}]
    call = (stereo(1920 * 35, 5), {"alignments": alignments, "wdsproc_pieces": pieces})
    codec = CodecSettings("mimi", weights=tiny_weights("mimi"))
    tokens = tokenize_waves(tmp_path, [call], 24000, codec, channels="each")
    rows = wdsproc.load(tokens, template="moshi", tokenizer=moshi.tokenizer, shuffle=False)
    assert [row["codes"][0].tolist() for row in rows] == [[0, YOU, *SILENT[2:]], HI_AT_2]


def test_word_times_can_come_later(moshi, tmp_path):
    table = tmp_path / "words.jsonl"
    table.write_text(json.dumps({"key": "3", "words": words(("hi", 0, 0.05))}))
    rows = wdsproc.load(moshi.tokens, template="moshi", tokenizer=moshi.tokenizer, metadata=table)
    assert {row["__key__"]: row["codes"][0].tolist() for row in rows}["3"] == [HI]


def test_a_long_call_is_named_and_a_word_cannot_spell_padding(moshi):
    assert text_stream(moshi.maker, {"words": []}, frames=3001) == "too_long_for_model"
    assert 3 not in text_stream(moshi.maker, {"words": words(("<pad>", 0, 0.5))})[:6]


def test_a_template_can_swap_the_sides_and_settle_labels_and_times(moshi, tmp_path):
    path = tmp_path / "own.yaml"
    path.write_text("extends: moshi\nchannels: [1, 0]\nmain_speaker: agent\ntimes_from: piece")
    data = wdsproc.load(moshi.tokens, template=path, tokenizer=moshi.tokenizer)
    (row,) = data
    assert row["codes"][1:9].tolist() == moshi.rows[1]["codes"][9:]
    metadata = PIECE | {"alignments": [["hi", [0.2, 0.3], "agent"]]}
    assert text_stream(fit(moshi.tokens, path, moshi.tokenizer), metadata) == HI_AT_2


def test_a_mono_folder_and_a_broken_tokenizer_are_refused(moshi, speech, tmp_path):  # noqa: F811
    with pytest.raises(UsageError, match="with --channels each"):
        wdsproc.load(speech, template="moshi", tokenizer=moshi.tokenizer)
    (tmp_path / "a.model").write_text("no model")
    with pytest.raises(UsageError, match="does not load"):
        wdsproc.load(moshi.tokens, template="moshi", tokenizer=tmp_path / "a.model")
