"""The real aws CLI, as forks of a server that has imported it already. A call then costs a third as much.

The `aws` that `start` makes is a small client. It hands its arguments, its environment and its standard
streams to the server, and exits with the status of the fork. If the client is killed, the fork dies with it.
"""

import atexit
import functools
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

_CLIENT = """#!{python} -IS
import json, os, socket, sys
connection = socket.socket(socket.AF_UNIX)
connection.connect({address!r})
socket.send_fds(connection, [b" "], [0, 1, 2])
connection.sendall(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\\n")
status = connection.recv(1)
sys.exit(status[0] if status else 255)
"""


@functools.cache
def start() -> Path:
    """Start the server, once for this process, and return the folder that has its `aws`."""
    folder = Path(tempfile.mkdtemp(prefix="wdsproc-aws-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    address = str(folder / "socket")
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-I", __file__, str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    atexit.register(server.kill)
    client = folder / "aws"
    client.write_text(_CLIENT.format(python=sys.executable, address=address))
    client.chmod(0o755)
    return folder


def _serve(listener: socket.socket) -> None:
    import awscli.clidriver

    awscli.clidriver.create_clidriver()  # This imports the commands.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Standard input closes when the process that started the server ends, however it ends.
    threading.Thread(target=_exit_at_end, args=(0,), daemon=True).start()
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            try:
                _answer(connection)
            except BaseException:
                traceback.print_exc(file=sys.stderr)
                sys.stderr.flush()
            os._exit(0)
        connection.close()


def _answer(connection: socket.socket) -> None:
    """Run one call in this fork, as if the client's own process did."""
    import awscli.clidriver

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    arguments, environment, folder = json.loads(connection.makefile("rb").readline())
    threading.Thread(target=_exit_at_end, args=(connection.fileno(),), daemon=True).start()
    environment["AWS_DATA_PATH"] = os.environ["AWS_DATA_PATH"]  # Importing awscli has set this.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # Python's own streams remember what kind of file the server had.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115 - the fork's exit closes it
    sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    sys.argv = ["aws", *arguments]
    try:
        status = awscli.clidriver.main()
    except SystemExit as error:
        status = error.code
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(bytes([status or 0]))


def _exit_at_end(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
