"""The recordings that the report's page can play, each beside what every codec's decoder makes of it."""

from collections.abc import Iterator, Mapping

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import token_field
from wdsproc.inspecting.files import encode_wav
from wdsproc.inspecting.models import Vocoder
from wdsproc.inspecting.page.render import Excerpt, WavOrReason
from wdsproc.runtime.originals import ChosenRows, Originals
from wdsproc.samples.captions import find_recording_captions, main_caption, recording_name

_SourceSounds = dict[tuple[str, str], WavOrReason]
"""The original sound of each recording, by its sample's key and its audio field."""


def make_excerpts(
    folder_state: FolderState,
    rows_by_shard: Mapping[str, ChosenRows],
    originals: Originals,
    vocoders: Mapping[str, Vocoder],
) -> list[Excerpt]:
    """Return an excerpt for each recording of the chosen rows. `vocoders` are by the name of their stream."""
    excerpts: list[Excerpt] = []
    for shard_name, receipt in folder_state.read_whole_receipts(rows_by_shard):
        rows = rows_by_shard[shard_name]
        source_sounds = _read_source_sounds(originals, receipt, rows)
        excerpts += _make_shard_excerpts(
            folder_state, shard_name, rows, source_sounds=source_sounds, vocoders=vocoders
        )
    return excerpts


def _read_source_sounds(originals: Originals, receipt: Receipt, rows: ChosenRows) -> _SourceSounds:
    """Read the rows' recordings from their source. If that fails, each unread one gets the reason instead."""
    sounds: _SourceSounds = {}
    try:
        for key, audio_field, clip in originals.read_clips(receipt, rows):
            sounds[key, audio_field] = encode_wav(clip.wave, clip.rate)
    except (TransferError, DataError) as error:
        reason = f"{error} (see --sources)"
        for key, row in rows.items():
            for audio_field in row.source:
                sounds.setdefault((key, audio_field), reason)
    return sounds


def _make_shard_excerpts(
    folder_state: FolderState,
    shard_name: str,
    rows: ChosenRows,
    source_sounds: _SourceSounds,
    vocoders: Mapping[str, Vocoder],
) -> Iterator[Excerpt]:
    """Yield the excerpts of one shard, decoding the stored codes of each recording."""
    caption_fields = folder_state.recipe.caption_fields
    for key, sample in folder_state.read_samples_by_key(shard_name, rows).items():
        documents = sample.documents(caption_fields)
        for audio_field, recording in rows[key].source.items():
            caption = main_caption(
                find_recording_captions(documents, caption_fields, recording_name(audio_field))
            )
            sounds = {"Source": source_sounds[key, audio_field]}
            for stream_name, vocoder in vocoders.items():
                stream = folder_state.axes.describe_stream(
                    token_field(audio_field, stream_name), is_codes=True
                )
                codes = stream.array(sample)
                title = f"From {stream_name}"
                if vocoder.can_decode:
                    sounds[title] = encode_wav(vocoder.decode(codes, recording), vocoder.rate)
                else:
                    sounds[title] = "It has no decoder."
            yield Excerpt(shard=shard_name, key=key, field=audio_field, caption=caption, sounds=sounds)
