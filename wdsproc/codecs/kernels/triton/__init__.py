"""The kernels for NVIDIA GPUs. Only this package imports Triton.

Read `kernels.py` first, which picks a kernel for each layer. Then follow one convolution:

1. `rows.py` turns the layer's input into a table of its rows' addresses, so that nothing is copied.
2. `product.py` has the layer, which prepares the weights and chooses the grid, and the kernel that it
   launches through `launcher.py`. Every other kernel's module has the same two parts.
3. `conv_parts.py` has the kernel's loop, and `arithmetic.py` explains how that loop gets float32's accuracy
   from float16 tensor cores.

The other plain kernels are in `channelwise.py`, `smooth_snake.py`, `attention.py`, `lstm.py` and
`resample.py`, and `activations.py` has the activations that kernels share. The remaining modules hold the
optional kernels that `../designs.py` lists.

A launch runs a grid of programs, and each program computes one block of the output. In a kernel, a parameter
in capitals is a constant of the compiled code, and a tensor parameter is a pointer. The kernels share these:

- `x` and `table` are the input, and `add` and `add_table` are rows to add to the output. Each pair is a
  `rows.Rows`. `GATHER` and `GATHER_ADD` tell whether the pair has a table.
- `ALIGNMENT` is a number of floats that divides every entry of those tables.
- `rows` is the number of output rows.
- `ROWS` and `COLUMNS` are the sides of a program's block of the output. `DEPTH` is the number of terms that
  one turn of its loop adds to each sum.
- `EXACT` asks for float32's accuracy. Without it, products are as accurate as TF32.

The sides of a block are powers of two, so a block can reach past the end of a tensor. Masks keep loads and
stores inside. Rows past the end mostly repeat the last row, so that only the store needs a mask for them.
"""
