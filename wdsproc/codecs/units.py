"""K-means units: the file of centroids, and the codec that replaces features by their nearest centroids."""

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
from wdsproc.codecs.packed import PackedClips, join_tensors
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line, require

MAX_CLUSTERS = 32767  # Units are stored as int16.
_CENTROIDS_VERSION = 1
_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"


def describe_features(info: StreamInfo) -> dict[str, Any]:
    """Return what a run's features must share with the features on which its centroids were fitted."""
    return {
        "weights_sha256": info.weights_sha256,
        "layer": info.settings["layer"],
        "normalize": info.settings["normalize"],
    }


def dump_centroids(centroids: np.ndarray, about: dict[str, Any]) -> bytes:
    """Return an `.npz` file with `centroids`, `[clusters, width]`, and with `about` as a JSON string.

    Equal input gives equal bytes, as the archive holds no time of writing.
    """
    about_json = json.dumps({"format_version": _CENTROIDS_VERSION, **about})
    arrays = {"centroids": centroids.astype(np.float32), "about": np.array(about_json)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def read_centroids(path: Path, allow_pickle: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the centroids as float32 `[clusters, width]`, and what the file says of their origin."""
    try:
        centroids, provenance = _read_any_format(path, allow_pickle)
        centroids = np.ascontiguousarray(centroids, np.float32)
    except UsageError:
        raise
    except Exception as error:  # Unpickling can raise almost anything.
        raise UsageError(f"cannot read centroids from {path}: {first_line(error)}") from error
    if provenance.get("format_version", 1) > _CENTROIDS_VERSION:
        raise UsageError(f"{path} was written by a newer wdsproc: upgrade to read it")
    if centroids.ndim != 2 or not 1 <= len(centroids) <= MAX_CLUSTERS or not np.isfinite(centroids).all():
        raise UsageError(
            f"{path} must hold finite [clusters, width] numbers, with 1 to {MAX_CLUSTERS} clusters"
        )
    return centroids, provenance


def _read_any_format(path: Path, allow_pickle: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """Read a bare `.npy`, an `.npz` from `dump_centroids`, or a pickle. Only the `.npz` has a provenance."""
    with path.open("rb") as file:
        magic = file.read(len(_NPY_MAGIC))
    if magic == _NPY_MAGIC:
        return np.load(path, allow_pickle=False), {}
    if magic.startswith(_ZIP_MAGIC):
        with np.load(path, allow_pickle=False) as archive:
            return archive["centroids"], json.loads(str(archive["about"]))
    if not allow_pickle:
        raise UsageError(
            f"{path} is neither a .npy nor a file from `wdsproc kmeans`. fairseq's models are pickles, "
            "which can run any code: if you trust this one, add --allow-pickle"
        )
    joblib = require("joblib", "kmeans", "a pickled k-means model")
    return joblib.load(path).cluster_centers_, {}


class UnitCodec(FastCodec):
    """A codec that replaces each frame of another codec's features by the index of its nearest centroid."""

    def __init__(self, feature_codec: FastCodec, settings: CodecSettings) -> None:
        self.feature_codec = feature_codec
        self.kernels = feature_codec.kernels
        info = feature_codec.info

        path = Path(settings.kmeans or "")
        centroids, provenance = read_centroids(path, settings.allow_pickle)
        if settings.layer is None and "layer" not in provenance:
            raise UsageError(f"{path} does not say which layer it was fitted on: state that with --layer")
        this_run = describe_features(info) | {"width": info.settings["model"]["hidden_size"]}
        fitting = provenance | {"width": centroids.shape[1]}
        for key, value in this_run.items():
            # What the file does not state cannot be checked.
            if key in fitting and fitting[key] != value:
                raise UsageError(f"{path} was fitted with {key} {fitting[key]}, but this run has {value}")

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
        """Encode clips of `[samples]` to `[1, frames]` each."""
        features = self.feature_codec.encode_packed(clips)  # [frames, width]
        units = [self.assign(block) for block in features.whole.split(self.quantizer_rows())]
        return PackedClips(join_tensors(units, axis=1), features.lengths, axis=1)
