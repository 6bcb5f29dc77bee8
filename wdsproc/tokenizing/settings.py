"""The defaults of `kmeans`. Importing this module does not import torch."""


class KMeansDefaults:
    """The defaults that the function `kmeans` and the flags of the same names share."""

    frames = 200_000
    max_shards = 100
    seed = 0
