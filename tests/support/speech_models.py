"""Tiny seeded CSM, Dia and Moshi, their tokenizers, and folders of calls."""

import io
import json
import string

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import processors
from transformers.convert_slow_tokenizer import import_protobuf

import wdsproc
from devkit.folders import byte_tokenizer
from devkit.seeded import sound
from devkit.shards import write_tar
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.tar.writer import npy_bytes

_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_SPREAD = {"initializer_range": 0.3}  # With the usual 0.02, every input would give nearly the same loss.
# This gives the text that the chat template of sesame/csm-1b gives.
CSM_CHAT = (
    "{% for turn in messages %}{{ bos_token }}[{{ turn.role }}]{{ turn.content[0].text }}{{ eos_token }}"
    "{% if turn.content[1] %}<|AUDIO|><|audio_eos|>{% endif %}{% endfor %}"
)


def csm_tokenizer(folder):
    """Save 260 ids: the bytes, a BOS, an EOS, and CSM's two markers. Like CSM's, it adds BOS and EOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_tokenizer(folder))
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_eos|>"], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|begin_of_text|> $A <|eot_id|>", special_tokens=[("<|begin_of_text|>", 256), ("<|eot_id|>", 257)]
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def moshi_tokenizer(folder):
    """Save a SentencePiece model with Moshi's special ids, the bytes, the letters and a few words."""
    proto = import_protobuf().ModelProto()
    kinds = proto.SentencePiece
    proto.pieces.add(piece="<unk>", type=kinds.UNKNOWN)
    for piece in ("<s>", "</s>", "<pad>"):
        proto.pieces.add(piece=piece, type=kinds.CONTROL)
    for byte in range(256):
        proto.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    for piece in ("▁", "▁hi", "▁you", "▁the", "re", *string.ascii_letters):
        proto.pieces.add(piece=piece, score=-1)
    proto.trainer_spec.byte_fallback = True
    folder.mkdir(exist_ok=True)
    (folder / "moshi.model").write_bytes(proto.SerializeToString())
    return str(folder / "moshi.model")


def tiny_csm(mimi):
    """Return CSM with this Mimi as its codec."""
    torch.manual_seed(0)
    shape = _LAYERS | _SPREAD | {"intermediate_size": 16, "vocab_size": 2048}
    config = transformers.CsmConfig(
        **shape,
        text_vocab_size=260,
        pad_token_id=257,
        bos_token_id=256,
        audio_token_id=258,
        audio_eos_token_id=259,
        depth_decoder_config=shape | {"backbone_hidden_size": 16},
        codec_config=_smallest_mimi(),
    )
    model = transformers.CsmForConditionalGeneration(config)
    model.codec_model = mimi
    return model.eval()


def tiny_dia():
    torch.manual_seed(0)
    shape = _LAYERS | _SPREAD | {"intermediate_size": 16, "head_dim": 8}
    cross = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    decoder = shape | {f"cross_{name}": value for name, value in cross.items()}
    config = transformers.DiaConfig(encoder_config=shape, decoder_config=decoder, **_SPREAD)
    return transformers.DiaForConditionalGeneration(config).eval()


def tiny_moshi(mimi):
    torch.manual_seed(0)
    shape = _LAYERS | _SPREAD | {"ffn_dim": 32}
    config = transformers.MoshiConfig(
        **shape, vocab_size=320, depth_decoder_config=dict(shape), audio_encoder_config=_smallest_mimi()
    )
    model = transformers.MoshiForConditionalGeneration(config)
    model.audio_encoder = mimi
    return model.eval()


def _smallest_mimi():
    widths = {"codebook_dim": 4, "vector_quantization_hidden_dimension": 4, "upsample_groups": 16}
    return {"model_type": "mimi", **_LAYERS, **widths, "intermediate_size": 16, "num_filters": 2}


def wav(wave, rate):
    """Return `[samples]` or `[samples, channels]` as a file that decodes to exactly those values."""
    buffer = io.BytesIO()
    soundfile.write(buffer, wave, rate, format="WAV", subtype="FLOAT")
    return buffer.getvalue()


def stereo(samples, seed):
    return np.stack([sound(samples, 24000, seed), sound(samples, 24000, seed + 100)], axis=1)


def tokenize_waves(folder, samples, rate, codec, **selection):
    """Tokenize samples that are each a wave and its JSON, and return the folder of tokens."""
    members = {}
    for number, (wave, metadata) in enumerate(samples):
        members[f"{number}.wav"] = wav(wave, rate)
        members[f"{number}.json"] = json.dumps(metadata).encode()
    shard = write_tar(folder / "0.tar", members)
    selection = wdsproc.Selection(clip=False, **selection)
    wdsproc.tokenize(shard, folder / "tokens", codec, selection=selection, run=wdsproc.RunSettings(workers=0))
    return folder / "tokens"


def fit(folder, template, tokenizer=None):
    """Return the `RowMaker` that `load` fits to a folder."""
    return wdsproc.load(folder, template=template, tokenizer=tokenizer)._id_rows.maker


def stored_sample(metadata, **codes_by_stream):
    members = {f"{stream}.npy": npy_bytes(np.asarray(codes)) for stream, codes in codes_by_stream.items()}
    return StoredSample("key", 0, members | {"json": json.dumps(metadata).encode()})
