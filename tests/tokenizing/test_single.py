"""`AudioTokenizer` gives what the job gives, however the sound is handed to it."""

import io
import pickle

import numpy as np
import pytest
import soundfile
import torch

from devkit.models import engines
from devkit.seeded import sound
from tests.support.tokens import make_tokens, stored
from wdsproc import AudioTokenizer, CodecSettings, DataError, UsageError

STEREO = (np.stack([sound(30000, 22050, seed) for seed in (1, 2)], 1) * 32767).astype(np.int16)
FLOATS = STEREO / 32768


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, 22050, format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def tokenizer(tiny_weights):
    return AudioTokenizer("mimi", weights=tiny_weights("mimi"), codebooks=5)


@pytest.fixture(scope="module")
def job(tiny_weights, tmp_path_factory):
    members = {"stereo.wav": wav(STEREO), "mono.wav": wav(STEREO[:, 0])}
    settings = CodecSettings("mimi", tiny_weights("mimi"), 5)
    return stored(make_tokens(tmp_path_factory.mktemp("job"), {"0": members}, settings), "mimi.npy")


FORMS = {
    "int16": STEREO,
    "big-endian": STEREO.astype(">i2"),
    "float64": FLOATS,
    "channels first": FLOATS.T.astype(np.float32),
    "torch": torch.from_numpy(STEREO.T),
    "torch with a gradient": torch.from_numpy(FLOATS).requires_grad_(),
    "mono": STEREO[:, 0],
    "mono row": FLOATS[None, :, 0],
    "mono column": torch.from_numpy(FLOATS[:, :1]).float(),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays(form, tokenizer, job):
    codes, expected = tokenizer.encode(FORMS[form], 22050), job["mono" if "mono" in form else "stereo"]
    assert isinstance(codes, np.ndarray) and codes.dtype == expected.dtype and np.array_equal(codes, expected)


def test_files_pairs_and_lists(tokenizer, job, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(wav(STEREO))
    items = [path, str(path), path.read_bytes(), soundfile.read(path), STEREO]
    results = [*tokenizer.encode(items * 4, 22050.0), *map(tokenizer.encode, items[:4])]
    assert len(results) == 24 and all(np.array_equal(codes, job["stereo"]) for codes in results)
    same, slower = tokenizer.encode([STEREO, STEREO], [22050, 11025])
    assert (same.shape, slower.shape, tokenizer.encode([])) == ((5, 18), (5, 35), [])


@pytest.mark.parametrize(
    ("audio", "rate", "error", "said"),
    [
        (np.zeros((2, 2)), 8000, UsageError, "ambiguous shape .2, 2."),
        (np.zeros((1, 2)), 8000, UsageError, "ambiguous shape"),
        (np.zeros((4, 900)), 8000, UsageError, "several clips as a list"),
        (np.zeros((1, 1, 900)), 8000, UsageError, "ambiguous shape"),
        (np.zeros(900, np.int32), 8000, UsageError, "int32, whose full scale is not known"),
        (np.zeros(900), None, UsageError, "needs its rate"),
        (np.zeros(900), 0.5, UsageError, "whole number of Hz"),
        ([np.zeros(900)], [8000, 8000], UsageError, "1 clips, but 2 rates"),
        ([0.1, 0.2], 8000, UsageError, "clip 0 is a float"),
        ("no/such.wav", None, UsageError, "no/such.wav cannot be read: No such file"),
        (np.zeros(0), 8000, DataError, "empty_audio"),
        ([np.zeros(9), np.full(9, np.nan)], 8000, DataError, "non_finite_audio: clip 1"),
        (np.full(9, np.inf, np.float16), 8000, DataError, "non_finite_audio"),
        ((np.zeros(9), 8000), 16000, UsageError, "two rates"),
        (b"not sound at all", None, DataError, "undecodable_audio"),
    ],
)
def test_what_is_not_clear_is_refused(tokenizer, audio, rate, error, said):
    with pytest.raises(error, match=said):
        tokenizer.encode(audio, rate)


def test_decoding_is_the_publishers(tokenizer, job, tiny_weights):
    codes = job["mono"]
    with torch.no_grad():
        theirs = engines("mimi", tiny_weights("mimi"))[1].decode(torch.from_numpy(codes).long()).numpy()
    waves = [*tokenizer.decode([codes, torch.from_numpy(codes)]), tokenizer.decode(codes.tolist())]
    assert tokenizer.sample_rate == 24000 and all(np.array_equal(wave, theirs) for wave in waves)
    wrong = {
        "not .18, 5.": codes.T,
        "integers": codes * 1.0,
        "code -1 is": codes * 0 - 1,
        "one length": [[1], [1, 2]],
    }
    for said, given in wrong.items():
        with pytest.raises(UsageError, match=said):
            tokenizer.decode(given)


def test_features_have_a_shortest_clip_and_no_decoder(tiny_weights):
    hubert = AudioTokenizer(CodecSettings("hubert", tiny_weights("hubert")), layer=2)
    assert hubert.encode(sound(720, 16000), 16000).shape == (2, 64)
    with pytest.raises(DataError, match="too_short_for_model"):
        hubert.encode(np.zeros(399), 16000)
    with pytest.raises(UsageError, match="no decoder"):
        hubert.decode([[1]])
    with pytest.raises(UsageError, match="no setting 'books'"):
        AudioTokenizer("mimi", books=2)
    for settings in ({"normalize": "no"}, {"layer": 2.5}):
        with pytest.raises(UsageError, match="must be (True or False|a whole number)"):
            AudioTokenizer("hubert", **settings)


def test_a_copy_gives_the_same_codes(tokenizer, job):
    assert np.array_equal(pickle.loads(pickle.dumps(tokenizer)).encode(STEREO, 22050), job["stereo"])
