"""The pieces that a recording is to be cut into, and the JSON that each piece inherits."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.events import Event, Piece, Sample
from wdsproc.samples.selection import Selection
from wdsproc.tar.scanner import Member

PIECES = "wdsproc_pieces"
"""The key under which the JSON of a recording that `pack` has stored whole lists the recording's pieces."""
_PIECES_IN_JSON = f'"{PIECES}"'.encode()


def without_captions(metadata: dict[str, Any], own: Iterable[str] = ()) -> dict[str, Any]:
    """Return the JSON without the default caption fields, and without the job's `own` caption fields.

    For a nested field such as `meta.title`, all of `meta` is left out.
    """
    caption_fields = (*own, *Selection.caption_fields)
    caption_keys = {field.partition(".")[0].lower() for field in caption_fields}
    return {key: value for key, value in metadata.items() if key.strip().lower() not in caption_keys}


def attach_pieces(sample: Sample, pieces: list[Piece], metadata: Any, selection: Selection) -> None:
    """Attach the pieces to a recording's sample. Each piece inherits the recording's JSON, `metadata`.

    The recording's caption is not inherited, since it is not the piece's, and neither are its other
    members. The sample gets a remark if anything is lost in this way.
    """
    if not isinstance(metadata, dict):
        metadata = {}
    inherited = without_captions(metadata, selection.caption_fields)
    for piece in pieces:
        piece.json = {"recording": sample.key, **inherited, **piece.json}
    lost_fields = {field for field in sample.members if fields.extension(field) not in fields.AUDIO}
    lost_fields.discard(fields.json_field(lost_fields))
    if len(inherited) < len(metadata) or lost_fields:
        sample.remarks += ("not_carried",)
    sample.pieces = pieces


def attach_listed_pieces(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Attach to each recording the pieces that `pack` has listed in its JSON."""
    for event in events:
        # A search of the bytes spares nearly all samples the parsing.
        if (
            isinstance(event, Sample)
            and "json" in event.members
            and _PIECES_IN_JSON in event.members["json"].data
        ):
            try:
                _give_listed_pieces(event, selection)
            except (DataError, msgspec.ValidationError) as error:
                event = event.drop("bad_json", f"{event.key}.json: {error}")
        yield event


def _give_listed_pieces(sample: Sample, selection: Selection) -> None:
    metadata = fields.parse_metadata(sample.members)
    if isinstance(metadata, dict) and PIECES in metadata:
        pieces = msgspec.convert(metadata.pop(PIECES), list[Piece])
        metadata.pop(fields.ORIGINAL_KEY, None)  # That is the recording's name, not a piece's.
        attach_pieces(sample, pieces, metadata, selection)


def put_json(sample: Sample, metadata: dict[str, Any]) -> None:
    """Make `metadata` the sample's JSON member, in place of any that it has."""
    field = fields.json_field(sample.members)
    data = fields.json_bytes(metadata)
    name = f"{sample.key}.{field}"
    sample.members[field] = Member(name=name, offset=sample.offset, size=len(data), data=data)
