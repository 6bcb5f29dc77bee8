"""Applying the start, end and channel columns of a side table to the rows of one recording."""

import io

from msgspec import structs

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables import times
from wdsproc.corpus.tables.manifests import make_piece_name
from wdsproc.corpus.tables.records import find_column
from wdsproc.corpus.tables.time_columns import find_time_columns
from wdsproc.corpus.utterances import Utterance


def with_spans(utterances: list[Utterance], recording: bytes, place: str) -> list[Utterance]:
    """Return the utterances of one recording, with the spans and channels that their columns name.

    Raise DataError if the recording does not show what the columns mean. `place` is for that message.
    """
    columns = find_time_columns(utterances[0].metadata)
    if columns is None:
        return utterances
    if not columns.channel and all(utterance.start is not None for utterance in utterances):
        return utterances
    shape = times.read_shape(io.BytesIO(recording))
    try:
        meaning = times.infer_time_meaning(columns, [(utterance.metadata, shape) for utterance in utterances])
    except times.UnclearTimes as error:
        raise DataError("bad_row", f"{place}: {error}") from error
    copies = [structs.replace(utterance) for utterance in utterances]
    for utterance in copies:
        was_piece = utterance.is_piece
        times.apply_times(meaning, utterance, utterance.metadata, shape)
        if utterance.is_piece and not was_piece and len(copies) > 1:
            utterance.name = _name_piece(utterance)
    return copies


def _name_piece(piece: Utterance) -> str:
    """Return a name for one of several pieces, which all have their recording's name so far."""
    id_column = find_column(piece.metadata, "id", "utt_id")
    row_id = str(piece.metadata.get(id_column or "", "")).strip()
    if row_id and row_id != piece.name:
        return row_id
    return make_piece_name(piece)
