"""What `export` and `load` ask of a fitted template, whatever the shape of its rows.

A passage is the samples that a model sees as one sequence. Usually that is a single sample. It can also be a
voice prompt and a sample, or the turns of a conversation. A row is one passage, or with `pack` several.

    samples  --measure-->  sizes  --(grouping.py)-->  passages  --encode-->  arrays  --stack-->  a batch
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from wdsproc.core.text import count, is_unicode
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import (
    find_recording_captions,
    list_recordings,
    main_caption,
    recording_name,
    without_texts_of_others,
)
from wdsproc.samples.channels import without_channel
from wdsproc.sequences.decoding import CodecRecord

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
IGNORED_LABEL = -100
"""The label that torch's loss passes over."""
LEFT_OUT_REASONS = {
    "no_text": "without text",
    "bad_text": "whose text has half a surrogate pair",
    "no_codes": "without those codes",
    "too_long": "longer than --length",
    "dropped_text": "with digits, acronyms or currency signs, which the trainer drops",
    "no_prompt": "without another sample to take as a prompt",
    "too_long_for_model": "longer than the model takes (tokenize --cut vad cuts long recordings)",
    "no_word_times": "without the times of their words",
    "bad_word_times": "whose word times are incomplete, or are not seconds within the sound",
    "unclear_speaker": "whose words are not labelled with the template's main_speaker",
    "unclear_times": "whose word times may count from the piece or from its recording (state times_from)",
    "too_short_for_trainer": "shorter than the trainer takes",
    "too_long_for_trainer": "longer than the trainer takes (tokenize --cut vad cuts long recordings)",
    "low_sample_rate": "whose sample rate is lower than the trainer takes",
    "text_too_long": "with more text than the trainer takes",
    "text_too_short": "with less text than the trainer takes for so long a sound",
}
"""Why a sample makes no row, and how a message says so. The reader's cache relies on the order."""
_CHUNK_SIZE = 500


class Passage(NamedTuple):
    """Samples in the order in which a model sees them. The first `context` of them bear no loss."""

    samples: Sequence[StoredSample]
    context: int = 0


class EncodedPassage(NamedTuple):
    """A passage as a model takes it.

    Attributes:
        length: The number of its steps, which is what `--length` limits. A step is an id, or a frame.
        arrays: Its integer arrays, by the names that the model gives them.
    """

    length: int
    arrays: dict[str, np.ndarray]


class SampleSize(NamedTuple):
    """The most that a sample adds to a passage: in steps, and in ids of a text that has its own limit."""

    length: int
    text_length: int = 0


@dataclass(frozen=True)
class PassageLimits:
    """What a model can take in one passage.

    Attributes:
        overhead: The steps that a passage has beyond the lengths of its samples.
        max_length: The most steps, if the model has a limit of its own.
        max_text_length: The most that the samples' `text_length` may add up to.
        max_speakers: The most speakers.
    """

    overhead: int = 0
    max_length: int | None = None
    max_text_length: int | None = None
    max_speakers: int | None = None


class RowMaker(ABC):
    """A template that has been fitted to a folder's streams. It can be pickled, for a loader's workers.

    Attributes:
        name: The template's name.
        streams: The streams whose codes go into the rows.
        digest: A hash of everything that decides a passage's arrays.
        vocab_size: The number of ids that the model's embeddings of text must hold.
    """

    name: str
    streams: list[Stream]
    digest: str
    vocab_size: int
    limits = PassageLimits()
    packs = False
    """Whether several passages can share a row."""
    joins_samples = True
    """Whether a passage can have more than one sample."""

    @abstractmethod
    def measure(
        self, samples: Sequence[StoredSample], caption_fields: Sequence[str]
    ) -> list[SampleSize | str]:
        """Return each sample's size, or the key in `LEFT_OUT_REASONS` if no passage can have it."""

    @abstractmethod
    def encode(
        self, passages: Sequence[Passage], caption_fields: Sequence[str]
    ) -> list[EncodedPassage | str]:
        """Encode each passage, or give the reason that `measure` gives for one of its samples."""

    def make_row(
        self, passages: Sequence[EncodedPassage], packed_length: int | None
    ) -> dict[str, np.ndarray]:
        """Return the arrays of one row. It has a single passage, unless it is packed to `packed_length`."""
        return passages[0].arrays

    @abstractmethod
    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        """Make a batch of rows, padded to `length` steps or else to the longest row."""

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that an export saves beside its rows, if there is one."""
        return None

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return what an export's `template.json` says of the template."""

    @abstractmethod
    def make_template(self, codec_record: CodecRecord, length: int | None) -> Any:
        """Return the public template of these rows, which `Template.open` also gives for their export."""


def in_chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield lists of as many items as a tokenizer or a table is best given at once."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _CHUNK_SIZE)), [])


def describe_left_out(counts: dict[str, int]) -> str:
    """Word the number of samples for each reason, as in "2 samples without text"."""
    phrases = [f"{count(number, 'sample')} {LEFT_OUT_REASONS[reason]}" for reason, number in counts.items()]
    return ", ".join(phrases)


def read_transcript(sample: StoredSample, caption_fields: Sequence[str], recording: str) -> tuple[str, Any]:
    """Return the main caption of one recording of the sample, and the sample's JSON.

    One side of a call has only its own text. That of the whole call has words that the side does not say.
    """
    documents = sample.documents(caption_fields)
    texts = without_texts_of_others(documents, sample.members, recording)
    if _is_one_of_several_channels(recording, sample):
        texts = {field: value for field, value in texts.items() if recording_name(field) == recording}
    caption = main_caption(find_recording_captions(texts, caption_fields, recording))
    return caption, documents.get(fields.json_field(documents), {})


def _is_one_of_several_channels(recording: str, sample: StoredSample) -> bool:
    if not recording or without_channel(recording) == recording:
        return False
    others = list_recordings(sample.members) - {recording, ""}
    return without_channel(recording) in map(without_channel, others)


def find_reason_to_leave_out(text: str | None, sample: StoredSample, stream: Stream) -> str | None:
    """Return the key in `LEFT_OUT_REASONS` that says why the sample is unusable, or None if it is usable."""
    if stream.field not in sample.members:
        return "no_codes"
    if not text:
        return "no_text"
    if not is_unicode(text):
        return "bad_text"
    return None
