"""The command line. Each command has a module, which takes flags in, makes one library call, and prints text.

Read `main.py` first. It builds the parser from the modules that `COMMANDS` names, runs the chosen one, and
turns errors into an exit status. A command's module, such as `status.py`, has three things:

    its docstring     is the command's help text.
    `add_arguments`   declares its flags. Shared ones are in `options.py`, `codec_options.py` and `corpus.py`.
    `run`             calls the library, prints through `output.py`, and returns the exit status.

`run` imports the library only when it is called, so that `--help` and a mistyped flag never wait for torch.
`summaries.py` puts a job's summary into words, `signals.py` stops a command on Ctrl-C or SIGTERM, and
`launch.py` starts a rank for each GPU.
"""
