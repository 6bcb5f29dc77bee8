"""Reading the sound that a folder's tokens were made from, as it was cut.

If the folder was made with `--keep-audio`, the sound is in its own tars. Otherwise it is read from the job's
sources, and each clip is compared with the index.
"""

import weakref
from collections.abc import Iterator, Sequence

from msgspec import structs

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.runtime.originals import ChosenRows, Originals, cut_clips, list_cuts
from wdsproc.samples.events import Clip, Sample
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import Transfer
from wdsproc.tar.scanner import Member


class TokenizedSound:
    """Reads the clips of a folder that `tokenize` wrote.

    `moved_sources` says where the sources are, if they are no longer where the job read them. `advice` is
    added to an error about a source, and says how the user can name another.
    """

    def __init__(
        self, folder_state: FolderState, moved_sources: Shards | None, transfer: Transfer, advice: str
    ) -> None:
        self._folder_state = folder_state
        self._advice = advice
        self._originals = None
        if not keeps_audio(folder_state):
            self._originals = Originals(folder_state, moved_sources, transfer)
            weakref.finalize(self, self._originals.close)

    def prepare(self, shard_names: Sequence[str]) -> None:
        """Do the work for these shards that processes which are forked later can share."""
        if self._originals:
            try:
                self._originals.open_corpora(shard_names)
            except TransferError as error:
                raise TransferError(f"{error} ({self._advice})") from error

    def read_shard(self, name: str, rows: ChosenRows) -> Iterator[tuple[str, Clip]]:
        """Yield the key and the clip of each row, in the source's order. A row must name one recording."""
        if self._originals:
            return self._read_originals(self._originals, name, rows)
        return self._read_kept(name, rows)

    def _read_originals(
        self, originals: Originals, name: str, rows: ChosenRows
    ) -> Iterator[tuple[str, Clip]]:
        receipt = dict(self._folder_state.read_whole_receipts([name]))[name]
        try:
            for original in originals.read_clips(receipt, rows, checked=True):
                yield original.key, original.clip
        except TransferError as error:
            raise TransferError(f"{error} ({self._advice})") from error
        except DataError as error:
            raise DataError(error.code, f"{error.detail} ({self._advice})") from error

    def _read_kept(self, name: str, rows: ChosenRows) -> Iterator[tuple[str, Clip]]:
        """Decode the recordings that `--keep-audio` has stored, for which the tar's own hash vouches."""
        for sample in read_folder_samples(self._folder_state, name, keys=set(rows)):
            # A recording that was taken out of another sample is now stored under its own field.
            row = structs.replace(rows[sample.key], piece=None)
            cuts = list_cuts(row, self._folder_state.recipe.channels_apart)
            for _, clip in cut_clips(sample, cuts):
                yield sample.key, clip


def keeps_audio(folder_state: FolderState) -> bool:
    """Tell whether `tokenize` has stored the sound beside the tokens."""
    kept_fields = folder_state.recipe.fields
    return bool(kept_fields and kept_fields.keep_audio)


def read_folder_samples(folder_state: FolderState, name: str, keys: set[str]) -> Iterator[Sample]:
    """Yield the samples with these keys from the folder's own tar. Raise DataError if it lacks one."""
    missing_keys = set(keys)
    for stored in folder_state.read_samples(name):
        if stored.key in missing_keys:
            missing_keys.remove(stored.key)
            yield _make_sample(stored)
        if not missing_keys:
            return
    url = folder_state.shard(name).url
    raise DataError("count_mismatch", f"{url} lacks {min(missing_keys)}, which its index names")


def _make_sample(stored: StoredSample) -> Sample:
    """Give a stored sample the form that the stages of `tokenize` take."""
    members = {}
    for field, data in stored.members.items():
        members[field] = Member(name=f"{stored.key}.{field}", offset=stored.offset, size=len(data), data=data)
    return Sample(key=stored.key, offset=stored.offset, members=members)
