"""The defaults of `verify` and `report`. Importing this does not import torch."""

MAX_SHARDS = 50
MAX_CLIP_SECONDS = 60.0  # each second of a clip adds about 100 KB to the page


class VerifyDefaults:
    clips = 64
    seed = 0
    max_seconds = 120.0
