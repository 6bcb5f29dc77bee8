"""The CUDA path on fake tensors, on which mixing devices or reading a value raises."""

from collections import Counter
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from seeded import sound
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode

from tests.support.models import TINY, engines
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs import devices, resample
from wdsproc.codecs.encoder import Encoder

NO_LAUNCH = ("__len__", "__getitem__", "__get__")


@pytest.fixture
def two_gpus(monkeypatch):
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of torch")
    pretended = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
    monkeypatch.setattr(devices, "cuda", pretended)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    for backend in (torch.backends.cuda.matmul, torch.backends.cudnn):
        backend.allow_tf32 = True
    for module, name in ((torch, "load"), (safetensors.torch, "load_file")):
        monkeypatch.setattr(module, name, unset_fake_temporarily()(getattr(module, name)))
    monkeypatch.setenv("LOCAL_RANK", "0")
    yield
    torch.backends.cuda.matmul.allow_tf32 = False
    resample._bands.cache_clear()


class Watcher(TorchFunctionMode):
    """Counts calls, and fails on a copy that would make the host wait."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        self.calls[name] += 1
        if name == "lstm":  # cuDNN's has no fake form, as it reads the batch sizes
            x, sizes, (hidden, cell), weights = arguments[:4]
            assert sizes.device.type == "cpu"
            assert {tensor.device for tensor in (hidden, cell, *weights)} == {x.device}
            return x.new_empty(len(x), hidden.shape[-1]), hidden.clone(), cell.clone()
        result = function(*arguments, **options)
        if name in ("to", "cpu", "cuda") and result.device != arguments[0].device:
            assert options.get("non_blocking") and result.is_cuda
        return result


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_window_stays_on_the_device_and_never_waits_for_it(name, precision, tiny_weights, request):
    weights, waves = tiny_weights(name), [(sound(n, 44100), 44100) for n in (1500, 30000, 9000, 9000)]
    on_cpu, _ = engines(name, weights)
    rate = on_cpu.info.sample_rate
    expected = on_cpu.encode([resample.resample(torch.from_numpy(wave), 44100, rate) for wave, _ in waves])
    request.getfixturevalue("two_gpus")
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = Encoder([CodecSettings(name.partition("-")[0], weights, precision=precision)])
        encoder.prepare(waves[:1], rate, encoder.device)  # the resampler's taps are uploaded once
        with Watcher() as watcher:
            arrays = encoder.codecs[0].encode(encoder.prepare(waves, rate, encoder.device))
    assert [(a.device, a.shape, a.dtype) for a in arrays] == [
        (encoder.device, b.shape, b.dtype) for b in expected
    ]
    assert encoder.device.type == "cuda"
    layers = {"mimi": 2, "hubert": 9, "hubert-large": 9}.get(name, 0)
    assert watcher.calls["scaled_dot_product_attention"] == layers  # one call a layer, not one a clip


@pytest.mark.parametrize("name", ["mimi", "encodec", "speechtokenizer"])
def test_more_clips_launch_no_more_kernels(name, tiny_weights, request):
    weights, counts = tiny_weights(name), []
    request.getfixturevalue("two_gpus")
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder = Encoder([CodecSettings(name, weights)])
        (clip,), rate = encoder.prepare([(sound(9000, 44100), 44100)], 44100, encoder.device), 24000
        resample.resample(clip, 44100, rate)  # its taps are uploaded once
        for clips in (2, 20):
            with Watcher() as watcher:
                encoder.codecs[0].encode(resample.resample_by_rate([clip] * clips, [44100] * clips, rate))
            counts.append({call: n for call, n in watcher.calls.items() if call not in NO_LAUNCH})
    assert counts[0] == counts[1]


def test_the_local_rank_chooses_the_gpu(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert devices.choose(None) == devices.choose("cuda") == torch.device("cuda:1")
    assert devices.choose("cuda:0") == torch.device("cuda:0")
    with pytest.raises(UsageError, match="sees 2 GPUs"):
        devices.choose("cuda:2")


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", False), ("bf16", False), ("tf32", True)])
def test_tf32_is_off_unless_asked_for(two_gpus, precision, allowed):
    devices.set_precision(precision, torch.device("cuda"))
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed
