"""How a job is run. Nothing here changes what is written. Importing this module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass

from wdsproc.core.errors import UsageError
from wdsproc.storage.sources import Transfer

REDO_CHOICES = ("changed", "damaged", "corrupt", "all")
"""The values that `--redo` takes."""
Handler = Callable[[Exception], bool]


@dataclass(frozen=True)
class RunSettings:
    """How a job is run. Each field but `handler` is the flag of the same name, and None lets the job decide.

    `transfer` holds the flags that say how bytes are fetched and stored.

    `handler` works as in webdataset: it is given a DataError for each rejected sample and each fault of a
    shard. If it returns True, the job goes on. If it returns False or raises, the job stops.
    """

    root: str | None = None
    name: str | None = None
    workers: int | None = None
    max_rejected: float | None = None
    accept_damaged: bool = False
    redo: str | None = None
    dry_run: bool = False
    rank: int | None = None
    world_size: int | None = None
    progress: bool = False
    transfer: Transfer = Transfer()
    handler: Handler | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise UsageError("--workers must be 0 or more")
        if self.max_rejected is not None and not 0 <= self.max_rejected <= 1:
            raise UsageError(f"--max-rejected is a share from 0 to 1, such as 0.1, not {self.max_rejected:g}")
        if self.redo not in (None, *REDO_CHOICES):
            raise UsageError(f"--redo must be one of {', '.join(REDO_CHOICES)}")
