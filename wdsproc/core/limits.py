"""Bounds far above real use, which docs/checking.md lists. Input is refused before it is held in full."""

# Past one of these, a sample is refused and the job goes on.
MEMBER_BYTES = 4 << 30
AUDIO_SECONDS = 6 * 3600
CUT_SECONDS = 48 * 3600  # of a recording that is cut into pieces, whose sound waits on disk
AUDIO_SAMPLES = 1 << 30  # of one channel: 6 hours at 48 kHz
SAMPLE_RATE = 768_000
CHANNELS = 64
JSON_DEPTH = 200
TEXT_BYTES = 256 << 20
# Far above unscaled 32-bit integers. A model's squares of more would overflow float32.
AMPLITUDE = 1e12

# Past one of these, a whole file is refused.
ROW_LENGTH = 32 << 20  # characters in a line or row of a table, or bytes in an item of a JSON list
ROW_VALUES = 2_000_000  # in a line or an item: a short value takes some 20 times the memory of its text
ROW_LINES = 100_000  # of one row, whose quoted cells hold line breaks
BLANK_LINES = 2_000_000  # one after another; a spreadsheet can save 1,048,576 empty rows
TEMPLATE_LENGTH = 1 << 20  # bytes in the file, and characters once its aliases are written out
LIST_BYTES = 256 << 20
LIST_LINE_LENGTH = 1 << 20
SHARDS = 5_000_000  # that one pattern or list names
TAR_HEADER_BYTES = 1 << 20  # of one member of an archive, with its long names and its map of holes
# An archive or a compressed table may unpack to the larger of these. Audio hardly compresses, and
# tables do so up to some fifty times. Silence and repeated text can a thousand times, but in small files.
UNPACKED_BYTES = 1 << 30
UNPACKED_RATIO = 100


def max_unpacked_bytes(packed_bytes: int) -> int:
    """Return the number of bytes to which a file of this size may unpack."""
    return max(UNPACKED_BYTES, UNPACKED_RATIO * packed_bytes)


def describe_unpacked_limit() -> str:
    """Return the words in which an error states `max_unpacked_bytes`."""
    return (
        f"the limit of {UNPACKED_BYTES >> 30} GiB or {UNPACKED_RATIO} times its own size, whichever is more"
    )
