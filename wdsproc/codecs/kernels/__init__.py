"""The operations that the fast engine's layers are made of, in three implementations.

Read `base.py` first. Its class `Kernels` lists the operations and implements them with torch. `native/`
overrides them with C for x86 CPUs, and `triton/` overrides them for NVIDIA GPUs.

A codec uses this package in three steps:

1. `choice.choose_kernels` picks an implementation. Before "auto" picks Triton's, `trial.py` has a child
   process (`trial_child.py`) compare them with torch's, and remembers the verdict (`verdict.py`). The same
   trial decides which of the optional Triton kernels (`designs.py`) are used.
2. While the codec loads, it hands each layer's weights to a method such as `Kernels.conv`, which rearranges
   them once and returns a callable layer.
3. While the codec encodes, it calls those layers on time-major `[rows, channels]` tensors. Where a layer's
   input is scattered over several tensors, `runs.py` describes the input without copying it.
"""
