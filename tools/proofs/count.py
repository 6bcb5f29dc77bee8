"""Count the launches, bytes and arithmetic of a window of 600 s, from resampling to codes.

Each launch is charged its inputs and outputs once, as if the cache caught all that it reads again. The speed
is an estimate for one H100 from those counts and assumed rates, for the encoder alone. No GPU measured it.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from benchmarks.common import print_table
from benchmarks.jobs import add_codecs_flag
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from proofs.tracing import RATE, Launch, Recorder, clip_lengths, encode, shapes_only
from wdsproc.codecs.encoder import GPU_WINDOW_SECONDS, POOL_CLIPS

CLIPS = {"0.5 to 2.5 s": (0.5, 2.5), "10 to 30 s": (10, 30)}
MOST_LAUNCHES = 600
MOST_GB = {"mimi": 169 / 2, "encodec": 140 / 2, "speechtokenizer": 190 / 2, "hubert": 102 / 2}
"""Half of what release 1 moved. Only these codecs have bars."""
FLOP_RATE, BYTE_RATE, LAUNCH_SECONDS, STEP_SECONDS = 150e12, 2.6e12, 4e-6, 15e-6
_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view")
_PICK_ROWS = ("index", "index_select", "index_copy_")


@dataclass
class Cost:
    bytes: float
    flop: float = 0.0
    is_step: bool = False

    def seconds(self, windows: float) -> float:
        """As many `windows` are pooled, and share each of an LSTM's steps."""
        least = STEP_SECONDS / windows if self.is_step else LAUNCH_SECONDS
        return max(self.bytes / BYTE_RATE, self.flop / FLOP_RATE, least)


class TorchCosts(TorchDispatchMode):
    """What is left to torch, and the copies from the host."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: list[Cost] = []

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        with self:  # so that one made of others, such as a reshape that copies, shows its parts
            result = operation.decompose(*arguments, **(options or {}))
        if result is not NotImplemented:
            return result
        result, name = operation(*arguments, **(options or {})), operation.overloadpacket.__name__
        inputs, outputs = _sizes((arguments, options)), _sizes(result)
        if name in _PICK_ROWS:  # they touch only those rows of their first argument
            inputs, outputs = inputs[1:], (inputs[-1:] if name == "index_copy_" else 2 * outputs)
        elif operation._schema.is_mutable and name in ("copy_", "fill_", "zero_"):
            inputs = inputs[1:]
        elif name.startswith("new_"):
            inputs = []
        if outputs and not operation.is_view and name not in _FREE:
            self.costs.append(Cost(sum(inputs) + sum(outputs)))
        return result


def _sizes(things: Any) -> list[int]:
    tensors = [thing for thing in tree_leaves(things) if torch.is_tensor(thing) and thing.is_meta]
    return [min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors]


def cost_of(launch: Launch, pairs: float) -> Cost:
    """`pairs` is the number of a query's keys, summed over the queries."""
    given, moved = launch.named, sum(_sizes(launch.arguments))
    if launch.name == "step":  # the weights stay in the cache from step to step
        units = len(given["states"]) * given["batch"] * given["width"]
        return Cost(4 * 8 * units, 8 * units * given["width"], is_step=True)
    if launch.name == "product":
        width = given["groups"] * given["width"]
        for base, table, channels in (("x", "table", given["channels"]), ("add", "add_table", width)):
            if given[table] is not None:
                moved += 4 * len(given[table]) * channels - given[base].nbytes
        return Cost(moved, 2 * given["rows"] * width * given["taps"] * given["terms"])
    if launch.name == "filter_channels":
        gathered = 4 * len(given["table"]) * given["channels"] - given["x"].nbytes if given["GATHER"] else 0
        return Cost(moved + gathered, 2 * given["CONVOLVE"] * given["TAPS"] * given["out"].numel())
    if launch.name == "attend":
        return Cost(moved, 4 * pairs * given["heads"] * given["width"])
    if launch.name == "turn":  # two thirds of it, read and written
        return Cost(moved + given["qkv"].nbytes / 3)
    return Cost(moved + (given["out"].nbytes if launch.name == "copy_rows" else 0))


def costs(name: str, lengths: list[int]) -> list[Cost]:
    recorder, pairs = Recorder(), []
    kernels = recorder.kernels()
    attention: Callable[..., Any] = kernels.attention

    def counted(frames: list[int], window: int | None) -> Any:
        pairs.append(sum(n * min(n, window or n) for n in frames))
        return attention(frames, window)

    kernels.attention = counted
    codec = shapes_only(name, kernels)
    with TorchCosts() as watched:
        encode(codec, lengths)
    return watched.costs + [cost_of(launch, sum(pairs) / max(len(pairs), 1)) for launch in recorder.launches]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_codecs_flag(parser)


def run(arguments: argparse.Namespace) -> bool:
    rows = list(_rows(arguments.codecs))
    header = "Codec", "Clips", "Launches", "LSTM steps", "GB", "Bar, GB", "TFLOP", "Estimated speed", "Result"
    print_table(header, rows)
    return all(row[-1] != "FAILED" for row in rows)


def _rows(codecs: list[str]) -> Iterator[tuple[object, ...]]:
    for name in codecs:
        for label, (shortest, longest) in CLIPS.items():
            lengths = clip_lengths(GPU_WINDOW_SECONDS, shortest, longest)
            found, windows = costs(name, lengths), math.ceil(POOL_CLIPS / len(lengths))
            steps = sum(cost.is_step for cost in found)
            launches, moved = len(found) - steps, sum(cost.bytes for cost in found) / 1e9
            speed = sum(lengths) / RATE / sum(cost.seconds(windows) for cost in found)
            yield (
                *(name, label, launches, steps or "", f"{moved:.1f}", MOST_GB.get(name, "")),
                *(f"{sum(cost.flop for cost in found) / 1e12:.1f}", f"{round(speed, -2):,.0f}"),
                ""
                if name not in MOST_GB
                else "ok"
                if launches <= MOST_LAUNCHES and moved <= MOST_GB[name]
                else "FAILED",
            )
