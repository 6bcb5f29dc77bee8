"""Make transformers' Moshi learn from rows in the way in which it generates.

Its own `forward` does not delay the codes that it takes, though `generate` does. It also asks the depth
decoder for the very frame that the main decoder has just been shown, and it fails on labels of -100. So the
`forward` here shifts and delays the rows as `generate` and Kyutai's own model do:

    step              0        1        2
    input, text       initial  t0       t1
    input, book 0     initial  a0       a1
    input, books 1-7  initial  initial  b0

The targets of a step are the input of the next.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers.models.moshi.modeling_moshi import MoshiConditionalGenerationOutputWithPast

from wdsproc.core.errors import UsageError
from wdsproc.sequences.frames.layout import FrameRecord
from wdsproc.sequences.frames.moshi import NO_STEP, TEXT_PAD_ID, WORD_FOLLOWS_ID


class MoshiForConditionalGeneration(transformers.MoshiForConditionalGeneration):
    """Moshi, which also takes a batch's `codes`. It has its parent's name, which checkpoints record.

    Attributes:
        first_codebook_weight: The weight of the semantic codebook in the loss, where each other has 1.
        text_padding_weight: The weight of a frame without a word in the loss of the text.
    """

    # These are the weights in moshi-finetune's example.
    first_codebook_weight = 100.0
    text_padding_weight = 0.5

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *args: Any,
        codes: Tensor | None = None,
        return_loss: bool = True,  # This tells `Trainer` that there is a loss to evaluate, without labels.
        **kwargs: Any,
    ) -> MoshiConditionalGenerationOutputWithPast:
        """Return the loss for `codes` `[rows, 17, frames]`. Without them, do what transformers does."""
        if codes is None:
            return super().forward(input_ids, attention_mask, *args, **kwargs)

        is_real = codes[:, 0] != NO_STEP
        steps = self._delay(codes.clamp(min=0))
        own_inputs, user_inputs = steps[:, 1:, :-1].chunk(2, dim=1)
        output = super().forward(
            input_ids=steps[:, 0, :-1],
            attention_mask=is_real.long(),
            moshi_audio_codes=own_inputs,
            user_audio_codes=user_inputs,
            use_cache=False,
        )

        # From here on, the real steps of all rows lie along one axis.
        targets = steps[:, : 1 + self.num_codebooks, 1:].transpose(1, 2)[is_real]
        audio_logits = self.depth_decoder(
            input_ids=targets[:, :-1],
            last_hidden_state=output.last_hidden_state[is_real][:, None],
            attention_mask=torch.ones_like(targets[:, :-1]),  # Without a mask, eager attention is not causal.
            use_cache=False,
        ).logits

        text_targets = targets[:, 0]
        text_weights = torch.ones_like(text_targets, dtype=torch.float32)
        is_padding = (text_targets == TEXT_PAD_ID) | (text_targets == WORD_FOLLOWS_ID)
        text_weights[is_padding] = self.text_padding_weight
        text_loss = _weighted_loss(output.logits[is_real], text_targets, text_weights)

        audio_targets = targets[:, 1:]
        is_code = audio_targets != self.config.audio_vocab_size
        audio_weights = is_code.float()
        audio_weights[:, 0] *= self.first_codebook_weight
        audio_loss = _weighted_loss(audio_logits, audio_targets * is_code, audio_weights)
        return MoshiConditionalGenerationOutputWithPast(
            loss=text_loss + audio_loss,
            logits=output.logits,
            depth_loss=audio_loss,
            audio_logits=audio_logits,
        )

    def _delay(self, codes: Tensor) -> Tensor:
        """Put the initial step before `[rows, 17, frames]`, and delay each side's later codebooks by one."""
        initial_code = self.config.audio_vocab_size
        steps = pad(codes, (1, 0), value=initial_code)
        steps[:, 0, 0] = self.config.vocab_size
        for first_book in (1, 1 + self.num_codebooks):
            later_books = slice(first_book + 1, first_book + self.num_codebooks)
            steps[:, later_books] = pad(steps[:, later_books, :-1], (1, 0), value=initial_code)
        return steps


def _weighted_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the cross-entropy, for `logits` that have one more axis than the others."""
    losses = cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return (losses * weights.flatten()).sum() / weights.sum()


def accept_codes(model: Any, record: FrameRecord) -> None:
    """Turn the model into the class above."""
    if type(model) not in (transformers.MoshiForConditionalGeneration, MoshiForConditionalGeneration):
        raise UsageError(
            f"prepare_model needs a MoshiForConditionalGeneration, not a {type(model).__name__}: "
            "call it before anything wraps the model"
        )
    config = model.config
    if config.num_codebooks != record.codebooks or config.vocab_size < record.vocab_size:
        raise UsageError(
            f"the rows have {record.codebooks} codebooks and {record.vocab_size} ids of text, but this model "
            f"takes {config.num_codebooks} and {config.vocab_size}"
        )
    model.__class__ = MoshiForConditionalGeneration
