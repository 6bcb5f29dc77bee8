import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsproc.sequences.filling import fill_rows

RANDOM = np.random.default_rng(0)
SECONDS = {
    "3 to 30 s": RANDOM.uniform(3, 30, 3000),
    "mostly short": RANDOM.lognormal(1.2, 0.7, 3000).clip(0.3, 30),
    "about 7 s": RANDOM.normal(7, 2, 3000).clip(1, 15),
    "mostly near 15 s": 17 - RANDOM.gamma(1.5, 3, 3000).clip(0, 15),
}


@settings(max_examples=150)
@given(st.lists(st.integers(1, 60), max_size=60), st.integers(0, 200))
def test_each_sample_is_in_one_row_that_it_fits(lengths, more):
    room = max(lengths, default=1) + more
    rows = fill_rows(lengths, room)
    assert sorted(n for row in rows for n in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[n] for n in row) <= room for row in rows)


@pytest.mark.parametrize("name", SECONDS)
@pytest.mark.parametrize(("per_second", "room"), [(53, 2048), (103, 4096), (85, 8192)])
def test_speech_fills_rows(name, per_second, room):
    lengths = (SECONDS[name] * per_second + 6).astype(int).tolist()
    three_alike = (name, room) == ("mostly near 15 s", 2048)  # which leave little choice
    assert sum(lengths) / len(fill_rows(lengths, room)) / room >= (0.97 if three_alike else 0.98)


def test_clips_of_like_length_fill_rows_of_two_sizes():
    lengths = RANDOM.integers(1200, 1600, 3000).tolist()
    assert sum(lengths) / len(fill_rows(lengths, 8192)) / 8192 >= 0.98
