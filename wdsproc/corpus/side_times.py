"""Cutting a sample by the start, end and channel columns of its rows in `--metadata`."""

import io

from msgspec import structs

from wdsproc.core.errors import DataError
from wdsproc.corpus import times
from wdsproc.corpus.rows import piece_name
from wdsproc.corpus.tables import find_column
from wdsproc.corpus.utterances import Utterance


def with_times(listed: list[Utterance], sound: bytes, place: str) -> list[Utterance]:
    """Return the utterances of one recording, with the spans and channels that their columns name.

    Raises DataError if the recording does not show what the columns mean.
    """
    columns = times.time_columns(listed[0].metadata)
    if columns is None or (not columns.channel and all(each.start is not None for each in listed)):
        return listed
    shape = times.read_header(io.BytesIO(sound))
    try:
        reading = times.settle_reading(columns, [(each.metadata, shape) for each in listed])
    except times.UnclearTimes as error:
        raise DataError("bad_row", f"{place}: {error}") from error
    timed = [structs.replace(each) for each in listed]
    for each in timed:
        was_piece = each.is_piece
        times.cut_by(reading, each, each.metadata, shape)
        if each.is_piece and not was_piece and len(timed) > 1:
            identity = str(each.metadata.get(find_column(each.metadata, "id", "utt_id") or "", "")).strip()
            each.name = identity if identity not in ("", each.name) else piece_name(each)
    return timed
