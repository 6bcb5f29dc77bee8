"""Remakes this folder: a tiny tokenizer as the `qwen-tts` package saves it, and what it makes of it.

The package pins transformers 4.57.3, so run this from the project's root in a venv of its own:

    pip install qwen-tts==0.1.1 && python -m tests.codecs.qwen_tts.make
"""

from pathlib import Path

import numpy as np
import torch
from qwen_tts.core.tokenizer_12hz.configuration_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Config
from qwen_tts.core.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2 import Qwen3TTSTokenizerV2Model

from devkit import seeded

BOOKS = {"codebook_size": 64, "codebook_dim": 8, "hidden_size": 16, "intermediate_size": 32}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "sliding_window": 12}
ENCODER = {"num_filters": 2, "num_key_value_heads": 2, "num_quantizers": 6, "upsample_groups": 16}
DECODER = {"latent_dim": 8, "decoder_dim": 32, "num_key_value_heads": 1, "num_quantizers": 4, "head_dim": 12}

torch.manual_seed(0)
torch.set_grad_enabled(False)
encoder = BOOKS | LAYERS | ENCODER | {"vector_quantization_hidden_dimension": 8}
model = Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(encoder, BOOKS | LAYERS | DECODER, 4)).eval()
seeded.fit_mimi(model.encoder)
for name, parameter in model.decoder.named_parameters():
    if parameter.ndim > 1:
        parameter.normal_(0, 0.7 / parameter[0].numel() ** 0.5)
    elif name.endswith(("bias", "alpha", "beta")):
        parameter.normal_(0, 0.05)
    else:
        parameter.uniform_(0.5, 1)
model.half().save_pretrained(Path(__file__).parent)
for layer in model.modules():  # it keeps the entries that it has worked out
    if hasattr(layer, "_embed"):
        layer._embed = None
model = Qwen3TTSTokenizerV2Model.from_pretrained(Path(__file__).parent, dtype=torch.float32).eval()

made = {}
for samples in (1, 11520, 600001):
    wave = torch.from_numpy(seeded.sound(samples, 24000))[None]
    (codes,) = model.encode(wave, torch.ones_like(wave).long()).audio_codes
    made[str(samples)] = codes.T.numpy().astype(np.int16)
made["every_97th_sample"] = model.decode(codes[None]).audio_values[0][::97].numpy()
np.savez_compressed(Path(__file__).with_name("made.npz"), **made)
