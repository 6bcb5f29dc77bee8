"""Full-size models: real weights where they download, and seeded ones in the published layouts."""

import io

import pytest
import soundfile
import torch
from torchaudio.functional import resample

from devkit import seeded
from devkit.models import assert_same, clips_of, engines
from devkit.shards import read_tar
from wdsproc.tokenizing.demos import EXAMPLES


def speech(shard, rate):
    flacs = (data for name, data in read_tar(shard).items() if name.endswith(".flac"))
    waves = (soundfile.read(io.BytesIO(data), dtype="float32") for data in flacs)
    return [resample(torch.from_numpy(wave), source, rate) for wave, source in waves]


def full_size(name, weights, **settings):
    return engines.__wrapped__(name, weights, **settings)  # too large to keep


def test_mimi_with_all_its_real_codebooks(published):
    fast, reference = full_size("mimi", published("kyutai/mimi"), codebooks=32)
    spoken = speech(EXAMPLES / "speech-000000.tar", 24000)
    past_the_window = torch.cat(spoken)[: 11 * 24000 + 5]
    clips = [past_the_window, spoken[3], *(spoken[0][6000 : 6000 + n] for n in (1, 1919, 1920, 1921))]
    ours = fast.encode(clips)
    assert [codes.shape for codes in ours[2:]] == [(32, 1), (32, 1), (32, 1), (32, 2)]
    assert len(ours[0][0].unique()) > 50
    assert_same(ours, reference.encode(clips))


def test_mimi_on_recorded_speech(published, shared):
    fast, reference = full_size("mimi", published("kyutai/mimi"))
    clips = [clip for clip in speech(shared / "speech" / "en-000001.tar", 24000) if len(clip) < 48000][:10]
    assert_same(fast.encode(clips), reference.encode(clips))


def test_wav2vec2_features_are_hidden_state_nine(published):
    from transformers import Wav2Vec2Model

    fast, reference = full_size("hubert", published("facebook/wav2vec2-base-960h"))
    spoken = speech(EXAMPLES / "speech-000001.tar", 16000)
    clips = [spoken[0], spoken[4], spoken[1][5000:5400]]
    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").eval()
    with torch.no_grad():
        states = [model(clip[None], output_hidden_states=True).hidden_states[9][0] for clip in clips]
    assert fast.info.settings["normalize"] is False
    assert_same(fast.encode(clips), states)
    assert_same(reference.encode(clips), states)


@pytest.mark.parametrize("name", ["encodec", "speechtokenizer", "hubert", "snac"])
def test_seeded_weights_at_full_size(name, tmp_path, tiny_weights):
    fast, reference = full_size(
        name, tiny_weights(name) if name == "encodec" else seeded.make(name, tmp_path)
    )
    clips = clips_of(
        [99001 if name == "snac" else 33001, fast.info.min_samples, 1921, 3200], fast.info.sample_rate
    )
    ours = fast.encode(clips)
    assert_same(ours, reference.encode(clips))
    if name != "hubert":
        assert min(len(codebook.unique()) for codebook in ours[0]) > 25
