"""Count the launches and bytes of a window of 600 s, from resampling to codes.

Each launch is charged its inputs and outputs once, as if the cache caught all that it reads again.
The plain kernels are counted, and then all the designs that fit. No speed follows from these counts.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from benchmarks.common import print_table
from benchmarks.jobs import add_codecs_flag
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from proofs.tracing import Launch, Recorder, clip_lengths, encode, shapes_only
from wdsproc.codecs.encoder import GPU_WINDOW_SECONDS
from wdsproc.codecs.kernels.designs import DESIGNS

CLIPS = {"0.5 to 2.5 s": (0.5, 2.5), "10 to 30 s": (10, 30)}
MAX_LAUNCHES = 600
HALVED = ("mimi", "encodec", "snac")
"""The codecs with a bar: the designs must halve the bytes that the plain kernels move."""
_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view")
_PICK_ROWS = ("index", "index_select", "index_copy_")


@dataclass
class Cost:
    bytes: float
    is_step: bool = False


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


def cost_of(launch: Launch) -> Cost:
    given = launch.named
    if launch.name == "lstm_step":  # the weights stay in the cache from step to step
        units = len(given["states"]) * given["batch"] * given["width"]
        return Cost(4 * 8 * units, is_step=True)
    moved: float = sum(_sizes(launch.arguments))
    for base, table in (("x", "table"), ("base", "table"), ("add", "add_table")):
        if given.get(base) is not None and given.get(table) is not None:
            moved += len(given[table]) * given[base][0].nbytes - given[base].nbytes
    if launch.name == "paired_products" and given["between"] is None:
        moved -= given["out"].nbytes  # it adds the very rows that it has just read
    if launch.name == "rotate_heads":  # two thirds of it, read and written
        moved += given["qkv"].nbytes / 3
    if launch.name == "split_keys":  # it reads no queries
        moved -= given["qkv"].nbytes / 3
    if launch.name == "attend_to_split":  # it reads only the queries
        moved -= given["qkv"].nbytes * 2 / 3
    return Cost(moved)


def costs(name: str, lengths: list[int], designs: Sequence[str]) -> list[Cost]:
    recorder = Recorder()
    codec = shapes_only(name, recorder.kernels(designs=designs))
    with TorchCosts() as watched:
        encode(codec, lengths)
    return watched.costs + list(map(cost_of, recorder.launches))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_codecs_flag(parser)


def run(arguments: argparse.Namespace) -> bool:
    rows = list(_rows(arguments.codecs))
    header = (
        "Codec",
        "Clips",
        "LSTM steps",
        "Launches, plain",
        "Launches",
        "GB, plain",
        "GB",
        "Bar, GB",
        "Result",
    )
    print_table(header, rows)
    return all(row[-1] != "FAILED" for row in rows)


def _rows(codecs: list[str]) -> Iterator[tuple[object, ...]]:
    for name in codecs:
        for label, (shortest, longest) in CLIPS.items():
            lengths = clip_lengths(GPU_WINDOW_SECONDS, shortest, longest)
            both = [costs(name, lengths, designs) for designs in ((), DESIGNS)]
            steps = sum(cost.is_step for cost in both[0])
            launches = [len(found) - steps for found in both]
            moved = [sum(cost.bytes for cost in found) / 1e9 for found in both]
            bar = result = ""
            if name in HALVED:
                most = moved[0] / 2
                bar = f"{most:.1f}"
                result = "ok" if max(launches) <= MAX_LAUNCHES and moved[1] <= most else "FAILED"
            yield name, label, steps or "", *launches, *(f"{each:.1f}" for each in moved), bar, result
