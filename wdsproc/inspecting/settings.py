"""The defaults of `verify` and `report`. They stand apart so that `--help` can show them without torch."""

MAX_SHARDS = 50  # `report` counts codes and captions in this many shards.
MAX_CLIP_SECONDS = 60.0  # `report` plays no longer clip, as each second adds about 100 KB to the page.


class VerifyDefaults:
    """The defaults of the arguments of `verify` that have these names."""

    clips = 64
    seed = 0
    max_seconds = 120.0
