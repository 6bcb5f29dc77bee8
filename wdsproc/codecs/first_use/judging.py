"""The judgement of whether two engines differ by more than rounding, on only a few seconds of sound.

A near-tie changes one frame, but with residual codebooks it changes all later codes of that frame too. One
near-tie in a hundred frames could thus fail a share of 99.9% of the codes. So frames are counted here, and
a few may differ. A wrong layer changes a large share of them, and wrong padding most clips' last frames.
"""

from collections.abc import Sequence

import numpy as np

_NEAR_TIES = 2  # This many frames may always differ, and so may this many last frames.
_NEAR_TIE_SHARE = 0.01  # This share of the frames may differ besides.
_MAX_RELATIVE_ERROR = 1e-3
_MIN_VARIETY = 32


def describe_mismatch(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], frame_axis: int
) -> str | None:
    """Say how the two engines' arrays for the same clips differ, or return None if they agree."""
    for our_array, their_array in zip(ours, theirs, strict=True):
        if our_array.shape != their_array.shape:
            return f"a clip has the shape {list(our_array.shape)}, not {list(their_array.shape)}"
    if theirs[0].dtype.kind == "f":
        return _compare_features(ours, theirs)
    our_frames = [_put_frames_first(array, frame_axis) for array in ours]
    their_frames = [_put_frames_first(array, frame_axis) for array in theirs]
    return _compare_codes(our_frames, their_frames)


def _put_frames_first(codes: np.ndarray, frame_axis: int) -> np.ndarray:
    """Return codes such as `[codebooks, frames]` as `[frames, codebooks]`."""
    moved = np.moveaxis(codes, frame_axis, 0)
    return moved.reshape(len(moved), -1)


def _compare_features(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> str | None:
    """Hold each clip's features, `[frames, width]`, to the relative error that wdsproc promises."""
    for our_array, their_array in zip(ours, theirs, strict=True):
        expected = their_array.astype(np.float64)
        distance = np.linalg.norm(our_array - expected)
        norm = np.linalg.norm(expected)
        if not distance <= _MAX_RELATIVE_ERROR * norm:  # This also catches NaN.
            return (
                f"a clip's features have a relative error of {distance / norm:.2g}, where "
                f"{_MAX_RELATIVE_ERROR:g} is allowed"
            )
    return None


def _compare_codes(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> str | None:
    """Compare each clip's codes, `[frames, codebooks]`: first all frames, and then the last frames apart."""
    all_ours = np.concatenate(ours)
    all_theirs = np.concatenate(theirs)
    # A steady sound repeats its frame, and any near-tie in it. That counts once, unless the codes are so
    # few, as with a handful of k-means units, that a wrong engine would repeat its errors too.
    merge_repeats = len(np.unique(all_theirs, axis=0)) >= _MIN_VARIETY

    allowed = _NEAR_TIES + int(_NEAR_TIE_SHARE * len(all_theirs))
    if _count_differences(all_ours, all_theirs, merge_repeats) > allowed:
        differs = all_ours != all_theirs  # [frames, codebooks]
        first_codebook = int(differs.any(axis=0).argmax()) + 1
        return (
            f"{differs.any(axis=1).sum()} of {len(differs)} frames differ, from codebook {first_codebook} "
            f"on, where rounding explains at most {allowed}"
        )

    our_last = np.concatenate([frames[-1:] for frames in ours])
    their_last = np.concatenate([frames[-1:] for frames in theirs])
    wrong_last = _count_differences(our_last, their_last, merge_repeats)
    if wrong_last > _NEAR_TIES:
        return f"the last frame differs in {wrong_last} of {len(theirs)} clips"
    return None


def _count_differences(ours: np.ndarray, theirs: np.ndarray, merge_repeats: bool) -> int:
    """Count the frames in which two arrays of `[frames, codebooks]` differ."""
    differs = (ours != theirs).any(axis=1)
    pairs = np.concatenate([ours[differs], theirs[differs]], axis=1)
    if merge_repeats:
        pairs = np.unique(pairs, axis=0)
    return len(pairs)
