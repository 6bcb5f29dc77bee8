"""`dia` against `DiaProcessor` and the waveforms, and users' delay patterns against their models' code."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import wdsproc
from devkit.folders import write_folder
from devkit.seeded import sound
from tests.support.rows import parquet_rows, small, spoken  # noqa: F401
from tests.support.speech_models import fit, stored_sample, tiny_dia, tokenize_waves
from wdsproc import CodecSettings, Template, UsageError
from wdsproc.sequences.rows import Passage

PAGE = (Path(__file__).parents[2] / "docs/templates.md").read_text()
SAMPLES = [
    (sound(512 * 20, 44100, 1), {"text": " Hello, café.", "speaker": "ann"}),
    (sound(512 * 6, 44100, 2), {"text": "Hi.", "speaker": "bob"}),
    (sound(512 * 9 + 1, 44100, 3), {"text": "[S2] Yes. [S1] No."}),
    (sound(511, 44100, 4), {"text": "Oh"}),
]
TEXTS = ["[S1] Hello, café.", "[S1] Hi.", "[S2] Yes. [S1] No.", "[S1] Oh"]
pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")


@pytest.fixture(scope="module")
def dia(tmp_path_factory, tiny_weights):
    folder = tmp_path_factory.mktemp("dia")
    tokens = tokenize_waves(folder, SAMPLES, 44100, CodecSettings("dac", weights=tiny_weights("dac")))
    wdsproc.export(tokens, folder / "rows", template="dia")
    processor = transformers.DiaProcessor(
        transformers.DiaFeatureExtractor(sampling_rate=44100),
        transformers.DiaTokenizer(),
        transformers.DacModel.from_pretrained(tiny_weights("dac")),
    )
    codes = [sample["dac"].numpy() for sample in wdsproc.load(tokens, shuffle=False)]
    return SimpleNamespace(
        tokens=tokens,
        rows=parquet_rows(folder / "rows"),
        template=Template.open(folder / "rows"),
        processor=processor,
        model=tiny_dia(),
        codes=codes,
        stored=[stored_sample(fields, dac=each) for (_, fields), each in zip(SAMPLES, codes, strict=True)],
        maker=fit(tokens, "dia"),
    )


def test_each_row_is_the_processors(dia):
    for row, text, (wave, _) in zip(dia.rows, TEXTS, SAMPLES, strict=True):
        wanted = dia.processor(text=[text], audio=[wave], generation=False, output_labels=True)
        batch = dia.template.collate([row])
        batch["labels"] = batch["labels"].flatten(0, 1)
        assert {name: each.tolist() for name, each in batch.items()} == {
            name: each.tolist() for name, each in wanted.items()
        }


@pytest.mark.parametrize("length", [None, 50])
def test_a_padded_batch_gives_the_processors_loss(dia, length):
    waves = [wave for wave, _ in SAMPLES]
    inputs = dia.processor(text=TEXTS, audio=waves, generation=False, output_labels=True)
    data = wdsproc.load(dia.tokens, template="dia", length=length)
    batch = data.collate(list(data))
    assert batch["labels"].shape == (4, 9, length or 36)
    torch.testing.assert_close(dia.model(**batch).loss, dia.model(**inputs).loss)


def test_a_third_speaker_begins_another_row(tmp_path):
    samples = [(key, fields | {"talk": "a"}, codes) for key, fields, codes in spoken("dac", 4, speakers=3)]
    tokens = write_folder(tmp_path / "tokens", "dac", {"0": samples})
    wdsproc.export(tokens, tmp_path / "rows", template="dia", turns_of="talk")
    rows = parquet_rows(tmp_path / "rows")
    assert [bytes(row["input_ids"]).decode() for row in rows] == [
        f"\1 Say {first}, café. \2 Say {first + 1}, café." for first in range(3)
    ]
    read = wdsproc.load(tokens, template="dia", turns_of="talk", shuffle=False)
    assert [row["labels"].tolist() for row in read] == [row["labels"] for row in rows]


def test_trainer_takes_the_readers_batches(dia, tmp_path):
    """Accelerate slices every tensor of these batches along its first axis."""
    data = wdsproc.load(dia.tokens, template="dia")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=4, save_strategy="no", use_cpu=True
    )
    trainer = transformers.Trainer(tiny_dia(), arguments, train_dataset=data, data_collator=data.collate)
    wanted = dia.model(**dia.template.collate(dia.rows)).loss.item()
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


def test_turns_are_joined_and_context_bears_no_loss(dia):
    whole, prompted = dia.maker.encode(
        [Passage(dia.stored[:2]), Passage(dia.stored[:2], context=1)], ["text"]
    )
    wanted_ids = dia.processor.tokenizer.encode("[S1] Hello, café. [S2] Hi.", add_special_tokens=False)
    assert whole.arrays["input_ids"].tolist() == wanted_ids
    assert np.array_equal(dia.template.codes(whole.arrays["decoder_input_ids"]), np.hstack(dia.codes[:2]))
    for labels, codes in zip(prompted.arrays["labels"], dia.codes[1], strict=True):
        assert labels[labels != -100].tolist() == [*codes, 1024]

    sizes = dia.maker.measure(dia.stored[:2], ["text"])
    limits = dia.maker.limits
    assert whole.length == limits.overhead + sum(size.length for size in sizes)
    assert limits.max_text_length - sum(size.text_length for size in sizes) == 1024 - len(wanted_ids)
    with pytest.raises(UsageError, match="2 speakers at most"):
        dia.maker.encode([Passage(dia.stored[:3])], ["text"])


@pytest.mark.parametrize(
    ("letters", "frames", "fits"), [(1022, 3056, True), (1023, 5, False), (5, 3057, False)]
)
def test_the_encoders_and_the_decoders_limits_hold(dia, letters, frames, fits):
    sample = stored_sample({"text": "a" * letters}, dac=np.zeros((9, frames), np.int16))
    (size,) = dia.maker.measure([sample], ["text"])
    (row,) = dia.maker.encode([Passage([sample])], ["text"])
    if fits:
        assert (len(row.arrays["input_ids"]), len(row.arrays["decoder_input_ids"])) == (1024, 3072)
    else:
        assert size == row == "too_long_for_model"


def test_prompts_and_their_sound_are_the_processors(dia):
    voice = dia.template.after("Hello, café.", dia.codes[0], speaker="ann")
    cases = [
        (dia.template, dia.processor(text=["[S1] Hi."])),
        (voice, dia.processor(text=["[S1] Hello, café. [S2] Hi."], audio=[SAMPLES[0][0]])),
    ]
    for template, inputs in cases:
        prompt = template.prompt("Hi.", speaker="bob")
        assert {name: each.tolist() for name, each in prompt.items()} == {
            name: each.tolist() for name, each in inputs.items()
        }
        steps = dia.model.generate(**prompt, max_new_tokens=22)
        prompt_length = dia.processor.get_audio_prompt_len(inputs["decoder_attention_mask"])
        wanted = dia.processor.decode(steps, prompt_length)
        assert 0 < template.codes(steps).shape[1] < 22
        np.testing.assert_allclose(template.decode(steps)[: len(wanted)], wanted, atol=1e-5)
        assert abs(len(template.decode(steps)) - len(wanted)) < 512

    with pytest.raises(UsageError, match="do not begin with the turns"):
        voice.codes(dia.rows[1]["decoder_input_ids"])
    with pytest.raises(UsageError, match=r"template\.after"):
        dia.template.prompt("Hi.", dia.codes[0])


def test_steps_that_are_cut_short_or_wrong_give_no_made_up_codes(dia):
    steps = np.array(dia.rows[0]["decoder_input_ids"])
    assert np.array_equal(dia.template.codes(steps[:20], trim=True), dia.codes[0][:, :4])
    with pytest.raises(UsageError, match="end inside frame 4"):
        dia.template.codes(steps[:20])
    steps[10, 1] = 1025
    with pytest.raises(UsageError, match="codebook 1 of frame 1 is 1025"):
        dia.template.codes(steps, trim=True)


def test_dia_refuses_a_dac_of_another_rate(tiny_weights, tmp_path):
    codec = CodecSettings("dac", weights=tiny_weights("dac-24"))
    tokens = tokenize_waves(tmp_path, SAMPLES[:1], 44100, codec)
    with pytest.raises(UsageError, match="needs dac at 44100 Hz"):
        wdsproc.load(tokens, template="dia")


def test_the_documented_template_has_musicgens_pattern(tmp_path, small):  # noqa: F811
    (tmp_path / "musicgen.yaml").write_text(re.search(r"```yaml\n(kind: frames.*?)```", PAGE, re.DOTALL)[1])
    samples = spoken("encodec", 2)
    tokens = write_folder(tmp_path / "tokens", "encodec", {"0": samples})
    wdsproc.export(tokens, tmp_path / "rows", template=tmp_path / "musicgen.yaml", tokenizer=small)
    template = Template.open(tmp_path / "rows")
    rows = parquet_rows(tmp_path / "rows")
    config = transformers.MusicgenDecoderConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, ffn_dim=16, initializer_factor=0.3
    )
    model = transformers.MusicgenForCausalLM(config).eval()

    for row, (_, fields, codes) in zip(rows, samples, strict=True):
        with_bos = torch.tensor(np.pad(codes, [(0, 0), (1, 0)], constant_values=2048)).long()
        _, pattern = model.build_delay_pattern_mask(with_bos, 2048, max_length=codes.shape[1] + 4)
        assert row["decoder_input_ids"] == pattern[:, :-1].tolist()
        assert row["labels"] == pattern[:, 1:].masked_fill(pattern[:, 1:] == 2048, -100).T.tolist()
        assert row["input_ids"] == template.tokenizer.encode(fields["text"])
        assert np.array_equal(template.codes(pattern), codes)

    batch = template.collate(rows)
    config.decoder_start_token_id = 2048
    loss = model(input_ids=batch["decoder_input_ids"], labels=batch["labels"]).loss
    torch.testing.assert_close(loss, model(labels=batch["labels"]).loss)


@pytest.fixture
def tokens(tmp_path):
    return write_folder(tmp_path / "tokens", "dac", {"0": spoken("dac", 1)})


def test_a_template_without_text_has_higgs_pattern_on_the_first_codebooks(tokens, tmp_path):
    path = tmp_path / "higgs.yaml"
    path.write_text(f"kind: frames\ntext: []\ndelays: {list(range(8))}\nbos: 1024\neos: 1025\npad: 1025")
    data = wdsproc.load(tokens, template=path)
    (row,) = data
    codes = spoken("dac", 1)[0][2][:8]
    framed = torch.tensor(np.pad(codes, [(0, 0), (1, 1)], constant_values=[(0, 0), (1024, 1025)])).long()
    ids = SimpleNamespace(audio_stream_bos_id=1024, audio_stream_eos_id=1025)
    wanted = transformers.HiggsAudioV2Processor.build_delay_pattern(ids, framed[None])[0].T
    assert "input_ids" not in row and torch.equal(row["decoder_input_ids"], wanted[:-1])
    assert np.array_equal(data.template.codes(wanted), codes)
    assert data.template.prompt()["decoder_input_ids"].shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("kind: words", "Invalid value 'words'"),
        ("kind: frames\nbos: 1026", "missing required field `pad`"),
        ("kind: frames\nbos: 1026\npad: 1025", "needs --tokenizer"),
        ("extends: dia\nrow: [audio]", "unknown field `row`"),
        ("extends: dia\npad: 0", "0 as its `pad`, which is a code of sound"),
        ("extends: dia\ndelays: [0, -1]", ">= 0"),
        ("extends: dia\ncodebooks: 4", "9 delays for 4 codebooks"),
        ("extends: csm\ntext: []", "`text` is empty"),
        ("extends: moshi\nchannels: [1, 1]", "are the same"),
    ],
)
def test_a_wrong_template_is_refused(tokens, tmp_path, content, message):
    (tmp_path / "own.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        wdsproc.load(tokens, template=tmp_path / "own.yaml")
