"""The CUDA path on fake tensors, on which mixing devices or reading a value raises."""

import gc
import weakref
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode

from devkit.models import DISTINCT, engines
from devkit.seeded import sound
from devkit.shards import speech_shards
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs import devices, resample
from wdsproc.codecs.encoder import Encoder
from wdsproc.samples.arrays import Waves

NO_LAUNCH = ("__len__", "__getitem__", "__get__")


@pytest.fixture
def two_gpus(monkeypatch):
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of torch")
    pretended = SimpleNamespace(init=lambda: None, device_count=lambda: 2)
    monkeypatch.setattr(devices, "cuda", pretended)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    monkeypatch.setattr(Encoder, "_on_device", lambda _: nullcontext())
    # numpy cannot write to a fake tensor.
    monkeypatch.setattr(devices, "copy_for_upload", lambda wave, to: devices.memory_for_upload(len(wave), to))
    for module, name in ((torch, "load"), (safetensors.torch, "load_file")):
        monkeypatch.setattr(module, name, unset_fake_temporarily()(getattr(module, name)))
    monkeypatch.setenv("LOCAL_RANK", "0")
    yield
    resample._make_bands.cache_clear()


def window(encoder, taken):
    (codec,) = encoder.codecs
    return codec.encode_packed(encoder.prepare([taken], codec.info.sample_rate, codec.kernels))


class Watcher(TorchFunctionMode):
    """Counts calls, and fails on a copy that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        self.calls[name] += 1
        if name == "scaled_dot_product_attention":
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        if name == "lstm":  # cuDNN's has no fake form, as it reads the batch sizes
            x, sizes, (hidden, cell), weights = arguments[:4]
            assert sizes.device.type == "cpu"
            assert {tensor.device for tensor in (hidden, cell, *weights)} == {x.device}
            return x.new_empty(len(x), hidden.shape[-1]), hidden.clone(), cell.clone()
        result = function(*arguments, **options)
        if name in ("to", "cpu", "cuda") and result.device != arguments[0].device:
            assert options.get("non_blocking") and result.is_cuda
        return result


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "fp32") for name in DISTINCT]
    + [(name, "bf16") for name in ("mimi", "encodec", "hubert", "snac", "s3")],
)
def test_a_window_stays_on_the_device_and_never_waits_for_it(name, precision, tiny_weights, request):
    weights, waves = tiny_weights(name), [(sound(n, 44100), 44100) for n in (1500, 30000, 9000, 9000)]
    on_cpu, _ = engines(name, weights)
    rate = on_cpu.info.sample_rate
    expected = on_cpu.encode([resample.resample(torch.from_numpy(wave), 44100, rate) for wave, _ in waves])
    request.getfixturevalue("two_gpus")
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = Encoder([CodecSettings(name.partition("-")[0], weights, precision=precision)])
        with Watcher() as watcher:
            arrays = list(window(encoder, encoder.take_window(Waves.from_clips(waves))))
    assert [(a.device, a.shape, a.dtype) for a in arrays] == [
        (encoder.device, b.shape, b.dtype) for b in expected
    ]
    assert encoder.device.type == "cuda"
    layers = {
        "mimi": 2,
        "hubert": 9,
        "hubert-large": 9,
        "snac-44": 1,
        "s3": 2,
        "higgs": 2,
        "xcodec2": 2,
    }.get(name, 0)
    assert watcher.calls["scaled_dot_product_attention"] == layers  # one call a layer, not one a clip


@pytest.mark.parametrize("name", DISTINCT)
def test_more_clips_launch_no_more_kernels(name, tiny_weights, request):
    weights, counts = tiny_weights(name), []
    request.getfixturevalue("two_gpus")
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = Encoder([CodecSettings(name.partition("-")[0], weights)])
        for clips in (2, 2, 15):  # the first works out the resampler's taps
            taken = encoder.take_window(Waves.from_clips([(sound(9000, 44100), 44100)] * clips))
            with Watcher() as watcher:
                window(encoder, taken)
            counts.append({call: n for call, n in watcher.calls.items() if call not in NO_LAUNCH})
    assert counts[1] == counts[2]


def test_the_resampler_keeps_no_taps_on_the_device(two_gpus, monkeypatch):
    """A cache would free them while another stream still reads them."""
    uploads = []

    def upload(*arguments):
        uploads.append(weakref.ref(taps := devices.upload(*arguments)))
        return taps

    monkeypatch.setattr(resample, "upload", upload)
    with FakeTensorMode(allow_non_fake_inputs=True):
        resample.resample(devices.upload(np.zeros(900, np.float32), torch.device("cuda:0")), 44100, 24000)
    gc.collect()
    assert uploads and not any(taps() is not None for taps in uploads)


def test_a_failed_trial_costs_one_line_and_not_the_job(
    two_gpus, tiny_weights, tmp_path, monkeypatch, notices
):
    """The child is real, and finds none of the GPUs that are pretended here."""
    pytest.importorskip("triton")
    weights = tiny_weights("mimi")
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a pretended GPU")
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = Encoder([CodecSettings("mimi", weights)])
        taken = encoder.take_window(Waves.from_clips([(sound(3000, 24000), 24000)]))
        assert window(encoder, taken).whole.shape == (8, 2)
    assert [kernels.name for kernels in encoder.list_kernels()] == ["torch"]
    (line,) = notices()
    assert "a pretended GPU" in line and "torch sees 0 GPUs" in line and "\n" not in line


def test_the_local_rank_chooses_the_gpu(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert devices.choose_device(None) == devices.choose_device("cuda") == torch.device("cuda:1")
    assert devices.choose_device("cuda:0") == torch.device("cuda:0")
    with pytest.raises(UsageError, match="sees 2 GPUs"):
        devices.choose_device("cuda:2")


def test_gpus_on_which_cuda_cannot_start_stop_the_job(two_gpus, cli, tiny_weights, tmp_path):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 11040).\nPlease update"
        )

    devices.cuda.init, devices.cuda.DeferredCudaCallError = init, torch.cuda.DeferredCudaCallError
    command = (
        "tokenize",
        *speech_shards(tmp_path, 1),
        "-o",
        tmp_path / "out",
        "--weights",
        tiny_weights("mimi"),
    )
    result = cli(*command)
    assert result.status == 2 and "has 2 GPUs, but CUDA does not start (The NVIDIA driver" in result.err
    assert not list(tmp_path.glob("out/*.tar"))
    assert cli(*command, "--device", "cpu").status == 0
