"""K-means centroids: their file, and the codec that turns features into their numbers."""

import hashlib
import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.layers.quantizer import ResidualQuantizer
from wdsproc.codecs.packed import PackedClips, join
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line, require

_CENTROIDS_VERSION = 1
MAX_CLUSTERS = 32767  # units are int16


def fitted_on(info: StreamInfo) -> dict[str, Any]:
    """What features must share with those that the centroids were fitted on."""
    return {
        "weights_sha256": info.weights_sha256,
        "layer": info.settings["layer"],
        "normalize": info.settings["normalize"],
    }


def dump_centroids(centroids: np.ndarray, about: dict[str, Any]) -> bytes:
    """An `.npz` of `centroids` and `about`, a JSON string. Equal input gives equal bytes."""
    text = json.dumps({"format_version": _CENTROIDS_VERSION, **about})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in (("centroids", centroids.astype(np.float32)), ("about", np.array(text))):
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def read_centroids(path: Path, allow_pickle: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """float32 `[clusters, width]`, and what the file says of their origin."""
    about: dict[str, Any] = {}
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic == b"\x93NUMPY":
            centroids = np.load(path, allow_pickle=False)
        elif magic.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as archive:
                centroids, about = archive["centroids"], json.loads(str(archive["about"]))
        elif allow_pickle:
            centroids = require("joblib", "kmeans", "a pickled k-means model").load(path).cluster_centers_
        else:
            raise UsageError(
                f"{path} is neither a .npy nor a file from `wdsproc kmeans`. fairseq's models are pickles, "
                "which can run any code: if you trust this one, add --allow-pickle"
            )
        centroids = np.ascontiguousarray(centroids, np.float32)
    except UsageError:
        raise
    except Exception as error:  # unpickling raises almost anything
        raise UsageError(f"cannot read centroids from {path}: {first_line(error)}") from error
    if about.get("format_version", 1) > _CENTROIDS_VERSION:
        raise UsageError(f"{path} was written by a newer wdsproc: upgrade to read it")
    if centroids.ndim != 2 or not 1 <= len(centroids) <= MAX_CLUSTERS or not np.isfinite(centroids).all():
        raise UsageError(
            f"{path} must hold finite [clusters, width] numbers, with 1 to {MAX_CLUSTERS} clusters"
        )
    return centroids, about


class Units(FastCodec):
    """Each frame of `features` as the number of its nearest centroid, `[1, frames]`."""

    def __init__(self, features: FastCodec, settings: CodecSettings) -> None:
        self.features, self.kernels = features, features.kernels
        path, info = Path(settings.kmeans or ""), features.info
        centroids, about = read_centroids(path, settings.allow_pickle)
        if settings.layer is None and "layer" not in about:
            raise UsageError(f"{path} does not say which layer it was fitted on: state that with --layer")
        ours = fitted_on(info) | {"width": info.settings["model"]["hidden_size"]}
        theirs = ours | about | {"width": centroids.shape[1]}
        for key, value in ours.items():
            if theirs[key] != value:
                raise UsageError(f"{path} was fitted with {key} {theirs[key]}, but this run has {value}")
        self.assign = ResidualQuantizer([torch.from_numpy(centroids)], self.kernels)
        self.info = replace(
            info,
            name=f"{info.name}_units",
            dtype="int16",
            axes=("codebooks", "frames"),
            codebook_size=len(centroids),
            settings={**info.settings, "centroids_sha256": hashlib.sha256(centroids.tobytes()).hexdigest()},
        )

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        features = self.features.encode_packed(clips)
        rows = self.kernels.tile_rows(self.info.codebook_size or 1)
        return PackedClips(
            join([self.assign(block) for block in features.whole.split(rows)], 1), features.lengths, 1
        )
