"""The scripts that people would write instead of using wdsproc, each from tars to tars.

loop    the publisher's model, one clip at a time, which for s3 is its ONNX file under ONNX Runtime
padded  the same in zero-padded batches of clips sorted by length
onnx    the same model exported to ONNX Runtime, one clip at a time
"""

import argparse
import io
import json
import math
import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import open_clip
import soundfile
import torch
import torchaudio
import webdataset as wds
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from devkit.shapes import codec_of

# The rate, the samples of a frame, and the frames to whose multiple a clip is filled up.
FRAMING = {
    "mimi": (24000, 1920, 1),
    "encodec": (24000, 320, 1),
    "speechtokenizer": (16000, 320, 1),
    "hubert": (16000, 320, 1),
    "snac": (24000, 2048, 1),
    "snac-44": (44100, 3072, 4),
    "dac": (44100, 512, 1),
    "dac-24": (24000, 320, 1),
    "wavtokenizer": (24000, 600, 1),
    "encodec-32": (32000, 640, 1),
    "qwen3tts": (24000, 1920, 1),
    "s3": (16000, 640, 1),
    "higgs": (24000, 960, 1),
    "neucodec": (16000, 320, 1),
    "xcodec2": (16000, 320, 1),
}
# The published file of s3 takes one clip at a time, and the other two cannot mask a batch's sound.
WITHOUT_BATCHES = ("s3", "neucodec", "xcodec2")
_UNFRAMED_SAMPLES = {"higgs": 118}  # So many samples after a clip's last whole frame make no further frame.
CHUNK = 1_600_000  # as fairseq cuts a long clip for HuBERT
Model = Callable[[Tensor], Tensor]
"""`[batch, samples]` to `[batch, codebooks, frames]`, or for HuBERT `[batch, frames, width]`."""


def upstream(codec: str, weights: str, device: str = "cpu") -> Model:
    if codec == "s3":
        return _cosyvoice(weights)
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if codec == "mimi":
        model = transformers.MimiModel.from_pretrained(weights).eval().to(device)
        return lambda batch: model.encode(batch[:, None], num_quantizers=8).audio_codes
    if codec == "hubert":
        model = transformers.AutoModel.from_pretrained(weights, num_hidden_layers=9).eval().to(device)
        return lambda batch: torch.cat([model(chunk).last_hidden_state for chunk in batch.split(CHUNK, 1)], 1)
    if codec == "encodec":
        from encodec import EncodecModel

        model = EncodecModel.encodec_model_24khz(pretrained=False).eval().to(device)
        model.load_state_dict(torch.load(f"{weights}/encodec_24khz.th", weights_only=True))
        model.set_target_bandwidth(6.0)
        return lambda batch: model.encode(batch[:, None])[0][0]
    if codec == "speechtokenizer":
        from speechtokenizer import SpeechTokenizer

        files = f"{weights}/config.json", f"{weights}/SpeechTokenizer.pt"
        model = SpeechTokenizer.load_from_checkpoint(*files).eval().to(device)
        return lambda batch: model.encode(batch[:, None]).transpose(0, 1)
    if codec_of(codec) == "snac":
        from snac import SNAC

        model = SNAC.from_pretrained(weights).to(device)
        return lambda batch: _depth_first(model.encode(batch[:, None]))
    if codec == "qwen3tts":  # its package, which pins an old transformers, calls this class in this way
        config = json.loads(Path(weights, "config.json").read_text())["encoder_config"]
        config["sliding_window"] = 1 << 23  # Without flash attention, that version ignores the window.
        tensors = {
            k.removeprefix("encoder."): v for k, v in load_file(f"{weights}/model.safetensors").items()
        }
        model = transformers.MimiModel.from_pretrained(
            None, config=transformers.MimiConfig(**config), state_dict=tensors
        )
        model = model.eval().to(device)
        return lambda batch: model.encode(batch[:, None]).audio_codes[:, :16]
    model = transformers.AutoModel.from_pretrained(weights).eval().to(device)
    if codec in ("neucodec", "xcodec2"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(weights)
        return lambda batch: (
            model.encode(
                **extractor(list(batch.cpu()), sampling_rate=16000, return_tensors="pt").to(device)
            ).audio_codes
        )
    if codec_of(codec) == "dac":
        return lambda batch: (
            model.encode(pad(batch, (0, -batch.shape[1] % FRAMING[codec][1]))[:, None]).audio_codes
        )
    if codec == "encodec-32":
        return lambda batch: model.encode(batch[:, None]).audio_codes[0]
    return lambda batch: model.encode(batch[:, None]).audio_codes


def _cosyvoice(weights: str) -> Model:
    """Run the ONNX file as CosyVoice's tools do, on Whisper's spectrogram. It takes one clip, on the CPU."""
    from s3tokenizer import log_mel_spectrogram

    session = _open_session(f"{weights}/speech_tokenizer_v2.onnx")
    mel_input, length_input = session.get_inputs()

    def encode(batch: Tensor) -> Tensor:
        mel = log_mel_spectrogram(batch.cpu()).numpy()
        inputs = {mel_input.name: mel, length_input.name: np.array([mel.shape[2]], np.int32)}
        return torch.from_numpy(session.run(None, inputs)[0]).reshape(1, 1, -1)

    return encode


def _depth_first(levels: Sequence[Tensor]) -> Tensor:
    """SNAC's `[batch, codes]` at rates that double, to `[batch, rows, frames]`."""
    rows = levels[-1][:, :, None]
    for level in reversed(levels[:-1]):
        rows = torch.cat([level[:, :, None], rows.reshape(*level.shape, -1)], 2)
    return rows.mT


def export_onnx(codec: str, weights: str, path: Path) -> None:
    """From transformers' models, whose padding follows the input's length even when traced."""
    import transformers

    class Encode(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(weights).eval()

        def forward(self, batch: Tensor) -> Tensor:
            if codec == "encodec":
                return self.model.quantizer.encode(self.model.encoder(batch[:, None]), 6.0).transpose(0, 1)
            return self.model.encode(batch[:, None], num_quantizers=8).audio_codes

    # It looks for packed sequences, of which there are none, with an operator that ONNX lacks.
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
    with warnings.catch_warnings(), torch.no_grad(), unpacked:
        warnings.simplefilter("ignore")
        example = torch.randn(1, 11 * 24000 + 1)  # longer than Mimi's window, so that its mask is traced
        axes = {"wave": {1: "samples"}}
        torch.onnx.export(
            Encode().eval(), (example,), path, input_names=["wave"], dynamic_axes=axes, dynamo=False
        )


def _open_session(path: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path: str) -> Model:
    session = _open_session(path)
    return lambda batch: torch.from_numpy(session.run(None, {"wave": batch.numpy()})[0])


@torch.inference_mode()
def tokenize(codec: str, model: Model, shard: Path, out: Path, batch_size: int, device: str = "cpu") -> None:
    target, hop, whole = FRAMING[codec]
    samples = list(wds.tarfile_to_samples()([{"url": str(shard)}]))
    for sample in samples:
        wave, rate = soundfile.read(io.BytesIO(sample.pop("flac")), dtype="float32")
        sample["wave"] = torchaudio.functional.resample(torch.from_numpy(wave).to(device), rate, target)
        sample["clip.npy"] = open_clip.tokenize(json.loads(sample["json"])["text"]).int().numpy()
    ordered = sorted(samples, key=lambda sample: len(sample["wave"])) if batch_size > 1 else samples
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        waves = [sample.pop("wave") for sample in batch]
        results = model(torch.nn.utils.rnn.pad_sequence(waves, batch_first=True)).cpu()
        for sample, wave, result in zip(batch, waves, results, strict=True):
            if codec == "hubert":
                sample["hubert.npy"] = result[: (len(wave) - 400) // 320 + 1].numpy()
            else:
                counted = len(wave) - _UNFRAMED_SAMPLES.get(codec, 0)
                frames = math.ceil(counted / hop / whole) * whole if len(batch) > 1 else None
                codes = (
                    result[:, :frames].int()
                    if codec in ("neucodec", "xcodec2")
                    else result[:, :frames].short()
                )
                sample[f"{codec_of(codec)}.npy"] = codes.numpy()
    out.mkdir(parents=True, exist_ok=True)
    with wds.TarWriter(str(out / shard.name)) as writer:
        for sample in samples:
            writer.write(sample)


def _work(arguments: argparse.Namespace, shards: Sequence[Path], barrier: Any) -> None:
    torch.set_num_threads(arguments.threads)
    codec, peer = arguments.codec, arguments.peer
    model = onnx_runtime(arguments.weights) if peer == "onnx" else upstream(codec, arguments.weights)
    barrier.wait(600)
    ready = time.time()
    for shard in shards:
        tokenize(codec, model, shard, arguments.out, 8 if peer == "padded" else 1)
    print(json.dumps([ready, time.time()]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["loop", "padded", "onnx"])
    parser.add_argument("codec", choices=FRAMING)
    parser.add_argument("weights")
    parser.add_argument("processes", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("out", type=Path)
    parser.add_argument("shards", type=Path, nargs="+")
    arguments = parser.parse_args()
    context, count = multiprocessing.get_context("fork"), arguments.processes
    barrier = context.Barrier(count)
    workers = [
        context.Process(target=_work, args=(arguments, arguments.shards[n::count], barrier))
        for n in range(count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
