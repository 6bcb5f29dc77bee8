"""Laying out a histogram of the report: where its bars, grid lines and labels go.

Coordinates are those of SVG, so y grows downwards.

    0        _LEFT                 _RIGHT
      40 ----+----------------------+    _TOP
             |      ##              |
      20 ----|--##--##--------------|    a grid line
             |  ##  ##  ##      ##  |
       0 ----+----------------------+    _BASELINE
             0 s      2 s       4 s      the ticks
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsproc.core.text import count

_WIDTH = 700
_HEIGHT = 215
_LEFT = 52
_RIGHT = _WIDTH - 20
_TOP = 8
_BASELINE = _HEIGHT - 22
_BAR_MARGIN = 1
_MIN_BAR_HEIGHT = 1.5  # A lone outlier must still show.

_MAX_GRID_STEPS = 4
_MAX_EVEN_BINS = 40
_MIN_BIN_WIDTH = 0.01
_EDGE_DECIMALS = 6
# If the largest value is more than this many times the median, even bins would crowd all into the first few.
_SKEW_FACTOR = 8
# These are round numbers that lie about evenly on a logarithmic axis.
_EDGES_IN_A_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.15, 4, 5, 6.3, 8)


class Bar(NamedTuple):
    """A bar, placed by its top left corner. Its `title` shows when the pointer rests on it."""

    x: float
    y: float
    height: float
    title: str


@dataclass(frozen=True)
class Histogram:
    """All that the template needs to draw a histogram.

    Attributes:
        grid_lines: The y and the label of each horizontal line.
        ticks: The x and the text of each label under the bars.
        description: The histogram in words, for its caption and for screen readers.
    """

    bars: list[Bar]
    bar_width: float
    grid_lines: list[tuple[float, str]]
    ticks: list[tuple[int, str]]
    description: str
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    right: int = _RIGHT


def histogram(
    counts: Mapping[float, int], unit: str, noun: str, extremes: Sequence[str] = ("Shortest", "longest")
) -> Histogram:
    """Lay out a histogram of `counts`, which says how often each value occurs.

    `unit` is that of the values, and `noun` names one of the things counted. `extremes` has the words for the
    smallest and the largest value.
    """
    values = np.array(sorted(counts))
    weights = np.array([counts[value] for value in values.tolist()])
    quantile_ranks = np.array([0.5, 0.95]) * weights.sum()
    median, percentile_95 = values[np.searchsorted(weights.cumsum(), quantile_ranks)]
    is_logarithmic = median > 0 and values[-1] > _SKEW_FACTOR * median
    if is_logarithmic:
        smallest_positive = values[values > 0][0]
        edges = _logarithmic_edges(smallest_positive, values[-1])
    else:
        edges = _even_edges(values[-1])
    # Zeros have no place on a logarithmic axis, so they are clipped into the first bin.
    bin_counts, _ = np.histogram(values.clip(edges[0]), edges, weights=weights)

    grid_step = max(1, round(_round_up(bin_counts.max() / _MAX_GRID_STEPS)))
    top_count = grid_step * math.ceil(bin_counts.max() / grid_step)
    height_per_count = (_BASELINE - _TOP) / top_count
    bin_width = (_RIGHT - _LEFT) / len(bin_counts)

    bars = []
    for number, bin_count in enumerate(bin_counts.tolist()):
        if bin_count:
            height = round(max(bin_count * height_per_count, _MIN_BAR_HEIGHT), 1)
            x = round(_LEFT + number * bin_width + _BAR_MARGIN, 1)
            title = f"{edges[number]:g} to {edges[number + 1]:g} {unit}: {count(bin_count, noun)}"
            bars.append(Bar(x=x, y=round(_BASELINE - height, 1), height=height, title=title))

    axis_remark = ", on a logarithmic axis" if is_logarithmic else ""
    description = (
        f"{extremes[0]} {values[0]:g} {unit}, median {median:g} {unit}, 95% within {percentile_95:g} {unit}, "
        f"{extremes[1]} {values[-1]:g} {unit}. {count(int(weights.sum()), noun)}{axis_remark}."
    )
    return Histogram(
        bars=bars,
        bar_width=round(bin_width - 2 * _BAR_MARGIN, 1),
        grid_lines=_place_grid_lines(top_count, grid_step, height_per_count),
        ticks=_place_ticks(edges, bin_width, unit, is_logarithmic),
        description=description,
    )


def _place_grid_lines(top_count: int, grid_step: int, height_per_count: float) -> list[tuple[float, str]]:
    grid_lines = []
    for line_count in range(0, top_count + 1, grid_step):
        y = round(_BASELINE - line_count * height_per_count, 1)
        label = f"{line_count / 1e6:g}M" if line_count >= 1e6 else f"{line_count:,}"
        grid_lines.append((y, label))
    return grid_lines


def _place_ticks(
    edges: list[float], bin_width: float, unit: str, is_logarithmic: bool
) -> list[tuple[int, str]]:
    """Label the round edges of a logarithmic axis, or every second or fourth edge of an even one."""
    stride = 4 if len(edges) > 12 else 2
    suffix = " s" if unit == "s" else ""  # The other units are too long to repeat at each tick.
    ticks = []
    for number, edge in enumerate(edges):
        has_label = _is_round(edge) if is_logarithmic else number % stride == 0
        if has_label:
            ticks.append((round(_LEFT + number * bin_width), f"{edge:g}{suffix}"))
    return ticks


def _round_up(number: float) -> float:
    """Return the smallest round number that is at least `number`: 1, 2 or 5 times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(number))
    return next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= number)


def _is_round(number: float) -> bool:
    # Starting a little lower keeps a rounding error from leading to the next round number.
    return math.isclose(number, _round_up(0.999 * number))


def _even_edges(largest: float) -> list[float]:
    """Return the edges of bins of one round width, from 0 to just above `largest`."""
    width = _round_up(max(largest / _MAX_EVEN_BINS, _MIN_BIN_WIDTH))
    # A value on an edge belongs to the bin above it, even if the division comes out a little low.
    bins = int(largest / width + 1e-6) + 1
    return [round(number * width, _EDGE_DECIMALS) for number in range(bins + 1)]


def _logarithmic_edges(smallest: float, largest: float) -> list[float]:
    """Return the edges of ten bins a decade, from at most `smallest` to just above `largest`."""
    first_decade = math.floor(math.log10(smallest))
    last_decade = math.floor(math.log10(largest)) + 1
    edges = []
    for decade in range(first_decade, last_decade + 1):
        edges += [round(edge * 10.0**decade, _EDGE_DECIMALS) for edge in _EDGES_IN_A_DECADE]
    first = bisect_right(edges, smallest) - 1
    last = bisect_right(edges, largest)
    return edges[first : last + 1]
