"""The defaults of `kmeans`. Importing this does not import torch."""


class KMeansDefaults:
    frames = 200_000
    max_shards = 100
    seed = 0
