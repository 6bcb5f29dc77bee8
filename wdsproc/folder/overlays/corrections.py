"""What tables say about the samples of one shard, in the form in which `folder/overlays/laying.py` keeps it.

A shard's corrections have one line for each sample, in the tar's order. The line is empty if no row applies,
and otherwise a JSON list with one object of fields for each table that has any, earliest table first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from wdsproc.core.errors import TransferError
from wdsproc.folder.overlays.amending import amend_sample
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.storage.shared_file import SharedFile


@dataclass(frozen=True, slots=True)
class ShardCorrections:
    """The place of one shard's corrections in a file that all shards share.

    Attributes:
        digest: The hash of the corrections.
        caption_fields: The caption fields of the shard's folder.
    """

    digest: str
    caption_fields: tuple[str, ...]
    file: SharedFile = field(compare=False, repr=False)
    offset: int = field(compare=False, repr=False)
    size: int = field(compare=False, repr=False)

    def read_lines(self) -> list[bytes]:
        """Return the line of each sample."""
        try:
            return self.file.read(self.offset, self.size).split(b"\n")
        except OSError as error:
            raise TransferError(f"cannot read the cached rows of --metadata: {error}") from error

    def amend(self, sample: StoredSample, line: bytes) -> None:
        """Apply a sample's own line to it."""
        if line:
            amend_sample(sample, line, self.caption_fields)

    def amend_all(self, samples: Iterable[StoredSample]) -> Iterator[StoredSample]:
        """Yield all samples of the shard, each with its line applied."""
        for sample, line in zip(samples, self.read_lines(), strict=True):
            if line:
                amend_sample(sample, line, self.caption_fields)
            yield sample

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardCorrections":
        """Share the file with the copy, since nothing writes to it any more."""
        return self
