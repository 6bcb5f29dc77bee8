"""torch's switches for TF32 and attention, which are set while a codec runs and then put back.

The switches belong to the whole process. So threads that want the same mode share a hold on them, and a
thread that wants another mode waits until those threads have finished.

torch has two sets of switches for TF32. The legacy ones are `set_float32_matmul_precision` and cuDNN's
`allow_tf32`. Since torch 2.9 there is also a tree, in which a switch that was never set reads as its parent:

    ("generic", "all") > (backend, "all") > (backend, "matmul"), (backend, "conv"), (backend, "rnn")
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

_TreeSwitch = tuple[str, str]
"""A switch in torch's tree, as its backend and its operation."""


class _Mode(NamedTuple):
    """How a thread wants the switches to be set."""

    backend: str  # This is "cuda", or "mkldnn" for the CPU.
    tf32: bool
    foreign: bool  # Whether a plug-in's code runs on a GPU, and may read the legacy switches.


class _Switches:
    """The process's switches, which any number of threads may hold as long as they want the same mode."""

    def __init__(self) -> None:
        self._released = threading.Condition()
        self._holder_count = 0
        self._mode: _Mode | None = None
        self._undo = ExitStack()
        self._this_thread = threading.local()

    def hold(self, mode: _Mode | None) -> _Mode | None:
        """Exchange this thread's hold for a hold on `mode`, or for none. Return the mode that it held."""
        previous = getattr(self._this_thread, "mode", None)
        if mode == previous:
            return previous
        with self._released:
            self._this_thread.mode = None
            if previous is not None:
                self._holder_count -= 1
            if self._holder_count == 0:
                self._undo.close()
                self._released.notify_all()

            if mode is not None:
                self._released.wait_for(lambda: self._holder_count == 0 or self._mode == mode)
                if self._holder_count == 0:
                    _set_switches(mode, self._undo)
                self._holder_count += 1
                self._mode = mode
                self._this_thread.mode = mode
        return previous


_SWITCHES = _Switches()


@contextmanager
def use_precision(precision: str, device: torch.device, foreign: bool = False) -> Iterator[None]:
    """Run the block without the caller's autocast, and with TF32 only if `precision` is "tf32".

    Set `foreign` for code from outside wdsproc, which may ask torch's legacy switches what is set.
    """
    on_gpu = device.type == "cuda"
    mode = _Mode(backend="cuda" if on_gpu else "mkldnn", tf32=precision == "tf32", foreign=foreign and on_gpu)
    previous = _SWITCHES.hold(mode)
    try:
        with without_autocast(device):
            yield
    finally:
        _SWITCHES.hold(previous)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which the caller's autocast, if there is one, does not apply on the device."""
    device_type = "cuda" if device.type == "cuda" else "cpu"
    if torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()


def _set_switches(mode: _Mode, undo: ExitStack) -> None:
    """Set torch's switches for `mode`, and leave in `undo` the calls that put them back."""
    if mode.backend == "cuda" and not mode.foreign:
        # cuDNN's attention builds a graph for each new shape, and with packed clips nearly all are new.
        _change(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, False, undo)

    has_tree = hasattr(torch._C, "_set_fp32_precision_setter")
    if not has_tree:
        _set_legacy_switches(mode, undo)
        return

    leaves = [(mode.backend, operation) for operation in ("matmul", "conv", "rnn")]
    if mode.foreign:
        # The legacy switches write these leaves too, both when they are set and when they are put back.
        for leaf in (("mkldnn", "matmul"), *leaves):
            undo.callback(_restore_tree_switch, leaf, _read_tree_switch(leaf))
        _set_legacy_switches(mode, undo)
    _set_tree_switches(mode, leaves, undo)


def _set_legacy_switches(mode: _Mode, undo: ExitStack) -> None:
    """Set the legacy switches where that is possible. Once the caller has used the tree, reading raises."""
    matmul_precision = "high" if mode.tf32 else "highest"
    with suppress(RuntimeError):
        _change(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, matmul_precision, undo
        )
    with suppress(RuntimeError):
        _change(torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, mode.tf32, undo)


def _set_tree_switches(mode: _Mode, leaves: list[_TreeSwitch], undo: ExitStack) -> None:
    """Set switches from the root down, until all `leaves` read as `mode` wants.

    A switch that was never set reads as its parent. So a switch that still differs once its parent is right
    was set by the caller, and what it reads is what has to be put back.
    """
    if mode.tf32:
        value = "tf32"
        acceptable = ["tf32"]
    else:
        value = "ieee"
        acceptable = ["ieee", "none"]
    for switch in (("generic", "all"), (mode.backend, "all"), *leaves):
        if any(_read_tree_switch(leaf) not in acceptable for leaf in leaves):
            _change(partial(_read_tree_switch, switch), partial(_write_tree_switch, switch), value, undo)


def _change(read: Callable[[], Any], write: Callable[[Any], object], value: Any, undo: ExitStack) -> None:
    """Give one switch this value, unless it has it already, and note in `undo` how to put it back."""
    previous = read()
    if previous != value:
        write(value)
        undo.callback(write, previous)


def _read_tree_switch(switch: _TreeSwitch) -> str:
    return torch._C._get_fp32_precision_getter(*switch)


def _write_tree_switch(switch: _TreeSwitch, value: str) -> None:
    torch._C._set_fp32_precision_setter(*switch, value)


def _restore_tree_switch(switch: _TreeSwitch, value: str) -> None:
    if _read_tree_switch(switch) != value:
        _write_tree_switch(switch, value)
