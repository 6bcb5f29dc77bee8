"""The names of a recording's channels, which `--channels each` keeps apart.

Each channel becomes a clip of its own, under a field with the channel's number: `flac` gives `ch0.flac` and
`ch1.flac`, and `en.flac` gives `en.ch0.flac`. The index and the tokens go by these fields. A member of the
source can have such a name too, so only the recipe's `channels` says whether a field stands for a channel.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from wdsproc.samples import fields

_CHANNEL_AT_END = re.compile(r"(?:^|\.)ch[0-9]+$")


class ChannelOf(NamedTuple):
    """The field of a recording in the source, and the number of one of its channels, counted from 0."""

    audio_field: str
    channel: int


def name_channel(audio_field: str, channel: int) -> str:
    """Return the field for one channel of a recording, such as `en.ch1.flac` for `en.flac`."""
    return f"{fields.stem(audio_field)}ch{channel}.{fields.extension(audio_field)}"


def parse_channel_field(field: str) -> ChannelOf:
    """Return the recording and the channel for which `name_channel` has made this field."""
    *recording_parts, channel_part, extension = field.split(".")
    audio_field = ".".join([*recording_parts, extension])
    return ChannelOf(audio_field=audio_field, channel=int(channel_part.removeprefix("ch")))


def without_channel(recording: str) -> str:
    """Return `en` for `en.ch0`, and an empty string for `ch0`. Any other name is returned as it is."""
    return _CHANNEL_AT_END.sub("", recording)


def merge_channel_seconds(seconds_by_field: Mapping[str, float]) -> dict[str, float]:
    """Turn the length of each channel into that of each recording, whose channels all sound at once."""
    return {parse_channel_field(field).audio_field: seconds for field, seconds in seconds_by_field.items()}
