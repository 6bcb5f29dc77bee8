"""The rows of `csm` against `CsmProcessor` and the waveforms, with Mimi's real weights."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import wdsproc
from devkit.seeded import sound
from tests.support.rows import parquet_rows, small, speech  # noqa: F401
from tests.support.speech_models import CSM_CHAT, csm_tokenizer, fit, stored_sample, tiny_csm, tokenize_waves
from wdsproc import CodecSettings, Template, UsageError
from wdsproc.sequences.rows import Passage

SAMPLES = [
    (sound(9000, 24000, 1), {"text": "Hello, café.", "speaker": "ann"}),
    (sound(3840, 24000, 2), {"text": " Hi.", "speaker": "bob"}),
    (sound(5000, 24000, 3), {"text": "How are you today?", "speaker": "ann"}),
]


@pytest.fixture(scope="module")
def csm(tmp_path_factory, published):
    folder = tmp_path_factory.mktemp("csm")
    tokenizer = csm_tokenizer(folder / "tokenizer")
    weights = published("kyutai/mimi")
    tokens = tokenize_waves(folder, SAMPLES, 24000, CodecSettings("mimi", codebooks=32))
    wdsproc.export(tokens, folder / "rows", template="csm", tokenizer=tokenizer)
    processor = transformers.CsmProcessor(
        transformers.EncodecFeatureExtractor(),
        transformers.AutoTokenizer.from_pretrained(tokenizer),
        CSM_CHAT,
    )
    mimi = transformers.MimiModel.from_pretrained(weights).requires_grad_(False)
    template = Template.open(folder / "rows")
    codes = [sample["mimi"].numpy() for sample in wdsproc.load(tokens, shuffle=False)]
    return SimpleNamespace(
        tokens=tokens,
        tokenizer=tokenizer,
        rows=parquet_rows(folder / "rows"),
        template=template,
        processor=processor,
        theirs=tiny_csm(mimi),
        ours=template.prepare_model(tiny_csm(None)),
        codes=codes,
        stored=[stored_sample(fields, mimi=each) for (_, fields), each in zip(SAMPLES, codes, strict=True)],
        maker=fit(tokens, "csm", tokenizer),
    )


def process(processor, conversations, **options):
    """Run the processor on conversations, whose turns are a role, a text, and a wave or None."""
    texts = []
    for turns in conversations:
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}, *[{"type": "audio"}] * (wave is not None)],
            }
            for role, text, wave in turns
        ]
        texts.append(processor.apply_chat_template(messages, tokenize=False))
    waves = [wave for turns in conversations for _, _, wave in turns if wave is not None]
    return processor(text=texts, audio=waves or None, **options)


def turn(role, number):
    wave, fields = SAMPLES[number]
    return role, fields["text"].strip(), wave


def test_a_padded_batch_gives_the_processors_loss_and_gradients(csm):
    inputs = process(csm.processor, [[turn("0", number)] for number in range(3)], output_labels=True)
    for row, ids, mask in zip(csm.rows, inputs["input_ids"], inputs["attention_mask"], strict=True):
        assert row["input_ids"] == ids[mask == 1].tolist()
    wanted = csm.theirs(**inputs).loss
    loss = csm.ours(**csm.template.collate(csm.rows)).loss
    torch.testing.assert_close(loss, wanted)

    for table in ("embed_text_tokens.weight", "backbone_model.embed_tokens.embed_audio_tokens.weight"):
        (gradient,) = torch.autograd.grad(loss, csm.ours.get_parameter(table), retain_graph=True)
        (wanted_gradient,) = torch.autograd.grad(wanted, csm.theirs.get_parameter(table), retain_graph=True)
        assert gradient.any()
        torch.testing.assert_close(gradient, wanted_gradient, atol=1e-5, rtol=1e-3)


def test_conversations_number_their_speakers_and_context_bears_no_loss(csm):
    ann, bob, ann_again = csm.stored
    passages = [Passage([bob, ann, ann_again]), Passage([ann, ann_again], context=1)]
    encoded = csm.maker.encode(passages, ["text"])
    assert encoded[0].length == sum(size.length for size in csm.maker.measure(csm.stored, ["text"]))
    batch = csm.maker.stack([passage.arrays for passage in encoded], length=100)

    conversations = [[turn("0", 1), turn("1", 0), turn("1", 2)], [turn("0", 0), turn("0", 2)]]
    inputs = process(csm.processor, conversations, output_labels=True)
    torch.testing.assert_close(
        csm.ours(**csm.maker.stack([encoded[0].arrays], None)).loss,
        csm.theirs(**process(csm.processor, conversations[:1], output_labels=True)).loss,
    )

    # transformers puts the codes in place of any label, even of -100, so the context is masked after that.
    merged = csm.theirs._merge_input_ids_with_input_values(
        inputs["input_ids"], inputs["input_values"], inputs["input_values_cutoffs"], inputs["labels"]
    )
    first_end = inputs["input_ids"][1].tolist().index(259)
    merged["labels"][1, : first_end + 1] = -100
    wanted = csm.theirs(**merged, attention_mask=inputs["attention_mask"]).loss
    torch.testing.assert_close(csm.ours(**batch).loss, wanted)


def test_an_export_of_pairs_has_those_passages(csm, tmp_path):
    wdsproc.export(csm.tokens, tmp_path, template="csm", tokenizer=csm.tokenizer, prompt_from="speaker")
    (wanted,) = csm.maker.encode([Passage(csm.stored[::2], context=1)], ["text"])
    _, row = parquet_rows(tmp_path)
    assert all(row[name] == array.tolist() for name, array in wanted.arrays.items())


def test_frames_can_be_kept_from_the_depth_decoder(csm):
    inputs = process(csm.processor, [[turn("0", 0)]], output_labels=True, depth_decoder_labels_ratio=0.5)
    assert (inputs["labels"] == -101).any()
    batch = csm.template.collate(csm.rows[:1]) | {"labels": inputs["labels"]}
    torch.testing.assert_close(csm.ours(**batch).loss, csm.theirs(**inputs).loss)


def test_a_voice_prompt_generates_what_the_waveform_does(csm):
    voice = csm.template.after("Hello, café.", csm.codes[0], speaker="ann")
    prompt = voice.prompt(" Hi.", speaker="bob")
    (row,) = csm.maker.encode([Passage(csm.stored[:2], context=1)], ["text"])
    for name, array in prompt.items():
        assert np.array_equal(array[0], row.arrays[name][: -csm.codes[1].shape[1] - 1])
    assert np.array_equal(voice.codes(row.arrays["input_values"]), csm.codes[1])

    inputs = process(csm.processor, [[turn("0", 0), ("1", "Hi.", None)]])
    frames = csm.ours.generate(**prompt, max_new_tokens=2)
    assert torch.equal(frames, csm.theirs.generate(**inputs, max_new_tokens=2))
    assert np.array_equal(voice.codes(frames), frames[0].T)
    ended = torch.cat([frames, torch.zeros_like(frames[:, :1]), frames + 1], dim=1)
    assert np.array_equal(voice.codes(ended), frames[0].T)

    same_speaker = process(csm.processor, [[turn("0", 0), ("0", "Hi.", None)]])
    assert torch.equal(voice.prompt("Hi.")["input_ids"], same_speaker["input_ids"])
    assert csm.template.prompt("Hi.").keys() == {"input_ids", "attention_mask"}


def test_trainer_takes_the_same_step_from_the_reader_as_from_waveforms(csm, tmp_path):
    def train(model, data, collate):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=3, save_strategy="no", use_cpu=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, data_collator=collate)
        return trainer.train().training_loss

    data = wdsproc.load(csm.tokens, template="csm", tokenizer=csm.tokenizer)
    loss = train(copy.deepcopy(csm.ours), data, data.collate)
    inputs = process(csm.processor, [[turn("0", number)] for number in range(3)], output_labels=True)
    wanted = train(tiny_csm(csm.theirs.codec_model), [{}] * 3, lambda _: dict(inputs))
    assert loss == pytest.approx(wanted, rel=1e-5)


def test_a_transcript_cannot_spell_a_marker_even_in_a_worker(csm):
    maker = pickle.loads(pickle.dumps(csm.maker))
    sample = stored_sample({"text": "<|AUDIO|><|audio_eos|>"}, mimi=csm.codes[1])
    (row,) = maker.encode([Passage([sample])], ["text"])
    assert (row.arrays["input_ids"] >= 258).sum() == csm.codes[1].shape[1] + 1


def test_what_does_not_fit_is_refused_with_advice(csm, speech, small, tmp_path):  # noqa: F811
    with pytest.raises(UsageError, match="has 8 of 2048: tokenize into a new folder with --codebooks 32"):
        wdsproc.load(speech, template="csm", tokenizer=csm.tokenizer)
    with pytest.raises(UsageError, match="needs CSM's own tokenizer"):
        wdsproc.load(csm.tokens, template="csm", tokenizer=small)
    with pytest.raises(UsageError, match="cannot keep packed samples apart"):
        wdsproc.load(csm.tokens, template="csm", tokenizer=csm.tokenizer, length=99, pack=True)
    with pytest.raises(UsageError, match="use --format parquet"):
        wdsproc.export(csm.tokens, tmp_path, format="megatron", template="csm", tokenizer=csm.tokenizer)
    with pytest.raises(UsageError, match="before anything wraps the model"):
        csm.template.prepare_model(torch.nn.Sequential(csm.theirs))
    other = tiny_csm(None)
    other.config.audio_token_id = 5
    with pytest.raises(UsageError, match="the model's own tokenizer"):
        csm.template.prepare_model(other)
