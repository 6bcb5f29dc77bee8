"""Make transformers' CSM take stored codes, where it would encode a waveform in every step of training."""

from typing import Any

import torch
import transformers
from torch import Tensor

from wdsproc.core.errors import UsageError
from wdsproc.sequences.rows import IGNORED_LABEL

_ONLY_FIRST_CODEBOOK = -101  # CSM's label for a frame on which the depth decoder is not trained.


class CsmForConditionalGeneration(transformers.CsmForConditionalGeneration):
    """CSM, for which `input_values` may also be codes. It has its parent's name, which checkpoints record."""

    def _merge_input_ids_with_input_values(
        self,
        input_ids: Tensor,
        input_values: Tensor | None = None,
        input_values_cutoffs: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> dict[str, Tensor | None]:
        """Embed ids `[rows, steps]` and codes `[rows, steps, codebooks]`, and give each code its label.

        Both `forward` and `generate` call this, so the gradients reach the tables of embeddings.
        """
        if input_values is None or input_values.is_floating_point():
            return super()._merge_input_ids_with_input_values(
                input_ids, input_values, input_values_cutoffs, labels
            )

        is_audio = (input_ids == self.config.audio_token_id) | (input_ids == self.config.audio_eos_token_id)
        text_embeddings = self.embed_text_tokens(input_ids)
        audio_embeddings = self.backbone_model.embed_tokens(input_values)
        embeddings = torch.where(is_audio[..., None], audio_embeddings, text_embeddings)

        code_labels = None
        if labels is not None:
            code_labels = input_values.masked_fill(labels[..., None] == IGNORED_LABEL, IGNORED_LABEL)
            code_labels[..., 1:][labels == _ONLY_FIRST_CODEBOOK] = IGNORED_LABEL
        return {"inputs_embeds": embeddings, "labels": code_labels}


def accept_codes(model: Any, audio_ids: tuple[int, int], codebooks: int) -> None:
    """Turn the model into the class above. `audio_ids` are the rows' ids for a frame and for the end."""
    if type(model) not in (transformers.CsmForConditionalGeneration, CsmForConditionalGeneration):
        raise UsageError(
            f"prepare_model needs a CsmForConditionalGeneration, not a {type(model).__name__}: "
            "call it before anything wraps the model"
        )
    config = model.config
    model_ids = (config.audio_token_id, config.audio_eos_token_id)
    if model_ids != audio_ids or config.num_codebooks != codebooks:
        raise UsageError(
            f"the rows have {codebooks} codebooks and mark audio with the ids {audio_ids}, but this model "
            f"takes {config.num_codebooks} and {model_ids}: make the rows with the model's own tokenizer"
        )
    model.__class__ = CsmForConditionalGeneration
