"""The published configs where their classes do not default to them, and small ones for tests."""

from typing import Any

SPEECHTOKENIZER_CONFIG = {
    "n_filters": 64,
    "strides": [8, 5, 4, 2],
    "dimension": 1024,
    "semantic_dimension": 768,
    "bidirectional": True,
    "dilation_base": 2,
    "residual_kernel_size": 3,
    "n_residual_layers": 1,
    "lstm_layers": 2,
    "activation": "ELU",
    "codebook_size": 1024,
    "n_q": 8,
    "sample_rate": 16000,
}
SNAC_24KHZ = {
    "sampling_rate": 24000,
    "encoder_dim": 48,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 1024,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}
HIGGS_CONFIG: dict[str, Any] = {
    "target_bandwidths": [0.5, 1, 1.5, 2],
    "acoustic_model_config": {
        "model_type": "dac",
        "downsampling_ratios": [8, 5, 4, 2, 3],
        "upsampling_ratios": [8, 5, 4, 2, 3],
    },
}
VARIANTS: dict[str, dict[str, Any]] = {
    "snac-44": {
        "sampling_rate": 44100,
        "encoder_dim": 64,
        "encoder_rates": [2, 3, 8, 8],
        "decoder_dim": 1536,
        "decoder_rates": [8, 8, 3, 2],
        "attn_window_size": 32,
        "vq_strides": [8, 4, 2, 1],
    },
    "dac-24": {"sampling_rate": 24000, "downsampling_ratios": [2, 4, 5, 8], "n_codebooks": 32},
    "encodec-32": {
        "sampling_rate": 32000,
        "num_filters": 64,
        "upsampling_ratios": [8, 5, 4, 4],
        "codebook_size": 2048,
        "target_bandwidths": [2.2],
        "use_causal_conv": False,
        "use_conv_shortcut": False,
    },
}
"""The name of a model is its codec's, and after a hyphen that of a variant."""
MAX_SECONDS = {"s3": 30, "neucodec": 120, "xcodec2": 120}
"""These codecs reject a longer clip."""

_SMALL_MIMI = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_filters": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "codebook_dim": 32,
    "vector_quantization_hidden_dimension": 32,
    "upsample_groups": 64,
    "num_quantizers": 8,
    "sliding_window": 12,
}
_SMALL_DAC = {"encoder_hidden_size": 8, "decoder_hidden_size": 32}
_SMALL_XCODEC = {
    "encoder_hidden_size": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "quantization_dim": 64,
    "semantic_model_config": {
        "model_type": "wav2vec2-bert",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    },
}
SMALL: dict[str, dict[str, Any]] = {
    "mimi": _SMALL_MIMI,
    "encodec": {},  # the package builds one size only
    "speechtokenizer": {"n_filters": 8, "dimension": 64, "semantic_dimension": 32},
    "hubert": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "conv_dim": [32] * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    },
    "snac": {"encoder_dim": 16, "decoder_dim": 32},
    "snac-44": {"encoder_dim": 8, "decoder_dim": 64},
    "dac": _SMALL_DAC,
    "dac-24": _SMALL_DAC | {"n_codebooks": 4},
    "wavtokenizer": {
        "num_filters": 8,
        "hidden_size": 32,
        "codebook_dim": 32,
        "decoder_hidden_size": 32,
        "decoder_intermediate_size": 32,
        "decoder_num_layers": 1,
    },
    "encodec-32": {"num_filters": 8, "hidden_size": 32},
    "qwen3tts": _SMALL_MIMI | {"num_filters": 8, "num_quantizers": 18},
    "s3": {"width": 64, "layers": 2},
    "higgs": {
        "target_bandwidths": [0.5, 1],
        "codebook_dim": 16,
        "acoustic_model_config": HIGGS_CONFIG["acoustic_model_config"]
        | {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "hidden_size": 16},
        "semantic_model_config": {
            "model_type": "hubert",
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "conv_dim": [16] * 7,
            "num_conv_pos_embeddings": 16,
            "num_conv_pos_embedding_groups": 2,
        },
    },
    "neucodec": _SMALL_XCODEC,
    "xcodec2": _SMALL_XCODEC,
}


def codec_of(name: str) -> str:
    return name.partition("-")[0]
