"""Saved positions count in the order of a stable sort, whichever sort is used to find it."""

import numpy as np
import pytest

from wdsproc.training.batches import batch_by_length


@pytest.mark.parametrize("shortest", [0, 1])  # Blurring leaves samples without frames tied.
def test_blurred_lengths_are_in_the_order_of_a_stable_sort(shortest):
    frames = np.random.default_rng(0).integers(shortest, 5, 2000, np.int32)
    order, _ = batch_by_length(frames, max_frames=100, max_samples=None, random=np.random.default_rng(1))
    blurred = frames * np.random.default_rng(1).uniform(0.95, 1.05, len(frames))
    assert order.tolist() == sorted(range(len(frames)), key=lambda number: -blurred[number])
