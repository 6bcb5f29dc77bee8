"""Decide what a finished export does to the files that are in its folder already.

A new export replaces, as a whole, each earlier one that it overlaps. Without `--split`, it replaces them all.
The other exports are its neighbours, and stay as they are. An export that has the very same samples in other
files is a neighbour too. A file that no record vouches for is never removed.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count, printable
from wdsproc.exporting.destination import Destination
from wdsproc.exporting.record import ExportRecord, decode_record, is_record

_MAX_NAMED_FILES = 4


class DeliveryRefused(UsageError):
    """The export is finished, but what its folder holds keeps it from being put there."""


@dataclass(frozen=True)
class NewExport:
    """A finished export that waits to be put in its folder."""

    record: ExportRecord
    has_all_splits: bool
    """Whether `--split` was left out."""
    find_leftovers: Callable[[list[str], bool], list[str]]
    """The `find_leftovers` of its format."""


@dataclass
class FileChanges:
    """What must happen in the folder. Each list holds paths in it."""

    added: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    """Files of the replaced exports that are not there. A killed run may have left their folders."""
    old_records: list[str] = field(default_factory=list)


def plan_changes(export: NewExport, destination: Destination, overwrite: bool) -> FileChanges:
    """Work out the changes without making any. Raise `DeliveryRefused` if they would harm something."""
    present = destination.list_files()
    superseded: dict[str, ExportRecord] = {}
    neighbours: list[ExportRecord] = []
    for name in filter(is_record, present):
        record = decode_record(destination.read(name), destination.locate(name))
        overlaps = export.has_all_splits or export.record.overlaps(record)
        if overlaps and not export.record.complements(record):
            superseded[name] = record
        else:
            neighbours.append(record)

    changes = _compare_files(export.record, superseded.values(), neighbours, destination)
    _refuse_leftovers(export, present, [*superseded.values(), *neighbours], destination.url)
    if not overwrite:
        _refuse_losses(changes, destination.url)
    own_record, _ = export.record.encode()
    changes.old_records = [name for name in superseded if name != own_record]
    return changes


def apply_changes(changes: FileChanges, record: ExportRecord, destination: Destination) -> None:
    """Make the changes in an order that is safe to kill.

    The new record comes first and the old ones go last, so some record vouches for each file at any moment.
    Old files go before new ones come, so a sample is never in two splits.
    """
    destination.write(*record.encode())
    destination.remove(changes.removed + changes.replaced)
    destination.remove_empty_folders(changes.removed + changes.gone)
    destination.move_in(changes.added + changes.replaced)
    destination.remove(changes.old_records)


def _compare_files(
    new: ExportRecord,
    superseded: Collection[ExportRecord],
    neighbours: Collection[ExportRecord],
    destination: Destination,
) -> FileChanges:
    """Decide by its content what becomes of each file that the new export or a superseded one names."""
    names = set(new.files)
    for record in superseded:
        names.update(record.files)

    changes = FileChanges()
    foreign: list[str] = []  # No record vouches for the content of these files.
    shared: list[str] = []  # A neighbour needs these files as they are.
    earlier = [*superseded, *neighbours]
    for name in sorted(names):
        new_hash = new.files.get(name)
        if not destination.exists(name):
            if new_hash:
                changes.added.append(name)
            else:
                changes.gone.append(name)
            continue
        present_hash = destination.find_matching_hash(name, _recorded_hashes(name, [new, *earlier]))
        if present_hash is None and new_hash and _may_replace(name, earlier, destination):
            changes.replaced.append(name)
        elif present_hash is None:
            foreign.append(name)
        elif present_hash == new_hash:
            continue
        elif present_hash in _recorded_hashes(name, neighbours):
            if new_hash:
                shared.append(name)
        elif new_hash:
            changes.replaced.append(name)
        else:
            changes.removed.append(name)

    _refuse_conflicts(foreign, shared, destination.url)
    return changes


def _refuse_conflicts(foreign: list[str], shared: list[str], url: str) -> None:
    """Stop at the files that not even --overwrite may touch."""
    if foreign:
        raise DeliveryRefused(
            f"this export would have to replace or remove {_name_files(foreign)} in {url}, which no "
            "export is recorded to have left that way, so nothing was written. Even --overwrite spares such "
            "files: move or delete them yourself, or choose another folder with -o"
        )
    if shared:
        raise DeliveryRefused(
            f"the export of another split in {url} needs {_name_files(shared)} with other content, "
            "so nothing was written: choose another folder with -o, or export all splits together by "
            "leaving out --split"
        )


def _may_replace(name: str, records: list[ExportRecord], destination: Destination) -> bool:
    """Say whether --overwrite covers this file, which may be that of an export without a record.

    It does not cover a recorded file that the user has changed, a link, or the user's own README.md.
    """
    if _recorded_hashes(name, records) or not destination.is_file(name):
        return False
    return name != "README.md" or b"by `wdsproc export`" in destination.read(name)


def _recorded_hashes(name: str, records: Iterable[ExportRecord]) -> set[str]:
    """Return the hashes that these records give for one file."""
    return {record.files[name] for record in records if name in record.files}


def _refuse_leftovers(export: NewExport, present: list[str], records: list[ExportRecord], url: str) -> None:
    """Stop at files that no record names, and that a trainer would take for a part of the new export."""
    unrecorded = [name for name in present if not _recorded_hashes(name, records)]
    others = [name for name in unrecorded if name not in export.record.files]
    # If some of its own files are there without a record, the folder holds an export that has none.
    has_unrecorded_export = len(others) < len(unrecorded)
    leftovers = export.find_leftovers(others, has_unrecorded_export)
    if leftovers:
        raise DeliveryRefused(
            f"{url} has {_name_files(leftovers)}, which would pass for a part of this export, so nothing was "
            "written. No record shows that an export wrote them, so even --overwrite spares them: move or "
            "delete them yourself, or choose another folder with -o"
        )


def _refuse_losses(changes: FileChanges, url: str) -> None:
    """Stop if the changes take anything from an earlier export, and say what."""
    losses = []
    if changes.removed:
        losses.append(f"remove {_name_files(changes.removed)}")
    if changes.replaced:
        losses.append(f"replace {_name_files(changes.replaced)}")
    if losses:
        raise DeliveryRefused(
            f"this export would {' and '.join(losses)} in {url}, so nothing was "
            "written: choose another folder with -o, or pass --overwrite"
        )


def _name_files(names: list[str]) -> str:
    """Count the files for a message, and name the first few."""
    shown = [printable(name) for name in sorted(names)[:_MAX_NAMED_FILES]]
    if len(names) > _MAX_NAMED_FILES:
        shown.append("...")
    return f"{count(len(names), 'file')} ({', '.join(shown)})"
