"""The kernels for x86 CPUs, written in C.

Read `kernels.py` first. A layer comes about in this order:

1. `library.py` loads the build of `native.c` that this CPU can run.
2. `kernels.py` hands a layer's weights to `conv.py` or `snake.py`. They pack the weights (`memory.py`,
   `winograd.py`) and fill in a plan, which is a C struct with the layer's sizes and its weights' addresses.
3. Each call passes the plan and the addresses of the input and the output to a function of `native.c`.

A plan holds only addresses, so the Python object that owns it must keep alive all that it points to.
`spectral.py` alone uses no C.
"""
