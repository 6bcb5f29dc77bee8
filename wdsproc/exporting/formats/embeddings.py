"""The speaker embeddings of CosyVoice's rows: each sample's own, and the mean of its speaker's.

The trainer computes an embedding itself if a file has neither column, and fails on an empty cell. So either
all samples of an export have one, or none.
"""

import json
from typing import Any

import numpy as np
from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.exporting.formats.listed import Example
from wdsproc.samples.metadata import get_nonblank_value, get_speaker

OWN_EMBEDDING = "utt_embedding"
SPEAKER_EMBEDDING = "spk_embedding"
_WIDTH = 192


class SpeakerSum(Struct, array_like=True):
    """The sum of some embeddings of one speaker, as the bytes of float64 `[192]`, and how many they are."""

    total: bytes
    samples: int


class EmbeddingSums(Struct):
    """What a pass over some samples has found out about their embeddings.

    Attributes:
        key_with: The key of the first sample that has an embedding.
        key_without: The key of the first that has none.
        speakers: The sum for each speaker, by `_name_speaker`.
    """

    key_with: str | None = None
    key_without: str | None = None
    speakers: dict[str, SpeakerSum] = {}

    def add_example(self, example: Example, scope: str) -> None:
        """Count a sample. Samples have the same speaker only within one `scope`."""
        key = example.sample.key
        own = _read_embedding(example, OWN_EMBEDDING)
        stated_mean = _read_embedding(example, SPEAKER_EMBEDDING)
        if own is None:
            if stated_mean is not None:
                raise UsageError(
                    f"{key} has a {SPEAKER_EMBEDDING} but no {OWN_EMBEDDING}, and CosyVoice's trainer needs "
                    "both or neither: add that field with --metadata"
                )
            self.key_without = self.key_without or key
            return
        self.key_with = self.key_with or key
        speaker = _name_speaker(example, scope)
        if speaker:
            self._add_sum(speaker, SpeakerSum(total=own.astype(np.float64).tobytes(), samples=1))

    def add(self, other: "EmbeddingSums") -> None:
        """Count the samples of another pass."""
        self.key_with = self.key_with or other.key_with
        self.key_without = self.key_without or other.key_without
        for speaker, speaker_sum in other.speakers.items():
            self._add_sum(speaker, speaker_sum)

    def require_all_or_none(self) -> None:
        """Raise UsageError if only some of the samples have an embedding."""
        if self.key_with and self.key_without:
            raise UsageError(
                f"{self.key_with} has a {OWN_EMBEDDING} and {self.key_without} has none, but CosyVoice's "
                "trainer needs one in every row or in none: add the missing ones with --metadata"
            )

    def make_cells(self, example: Example, scope: str) -> dict[str, np.ndarray]:
        """Return both columns of a sample that was counted, as float32 `[192]`, or none if it has none."""
        own = _read_embedding(example, OWN_EMBEDDING)
        if own is None:
            return {}
        mean = _read_embedding(example, SPEAKER_EMBEDDING)
        speaker = _name_speaker(example, scope)
        if mean is None and speaker:
            speaker_sum = self.speakers[speaker]
            mean = (np.frombuffer(speaker_sum.total) / speaker_sum.samples).astype(np.float32)
        if mean is None:  # A sample without a speaker is a speaker of its own.
            mean = own
        return {OWN_EMBEDDING: own, SPEAKER_EMBEDDING: mean}

    def _add_sum(self, speaker: str, more: SpeakerSum) -> None:
        earlier = self.speakers.get(speaker)
        if earlier:
            total = np.frombuffer(earlier.total) + np.frombuffer(more.total)
            more = SpeakerSum(total=total.tobytes(), samples=earlier.samples + more.samples)
        self.speakers[speaker] = more


def _name_speaker(example: Example, scope: str) -> str | None:
    """Return a name that only this speaker of this scope has, or None if the sample has no speaker."""
    speaker = get_speaker(example.metadata)
    if speaker is None:
        return None
    return json.dumps([scope, str(speaker)])


def _read_embedding(example: Example, name: str) -> np.ndarray | None:
    """Return float32 `[192]` from the JSON's field of this name, or else from the member `KEY.NAME.npy`."""
    sample = example.sample
    value: Any = get_nonblank_value(example.metadata, name)
    if value is None and f"{name}.npy" in sample.members:
        value = sample.array(f"{name}.npy")
    if value is None:
        return None

    problem = f"the {name} of {sample.key} is not a list of {_WIDTH} finite numbers"
    advice = "compute it with CosyVoice's campplus.onnx, and give it with --metadata"
    try:
        if isinstance(value, str):  # The cells of a CSV are text.
            value = json.loads(value)
        embedding = np.asarray(value, np.float32).squeeze()
    except (TypeError, ValueError) as error:
        raise UsageError(f"{problem}: {advice}") from error
    if embedding.shape != (_WIDTH,) or not np.isfinite(embedding).all():
        raise UsageError(f"{problem}: {advice}")
    return embedding
