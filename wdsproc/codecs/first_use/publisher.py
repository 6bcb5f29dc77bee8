"""Running the publisher's model in a child process, on the CPU and in fp32.

A process of its own gives all its memory back, takes none from the GPU, and cannot end the job by crashing.
It also keeps the publisher's package, and whatever that does to torch when imported, out of the job.
"""

import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from wdsproc.codecs.first_use.excerpts import Wave
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import TransferError, first_line
from wdsproc.storage.children import ChildProcess

_MAX_SECONDS = 480  # Other ranks wait ten minutes for this one.
_CHILD_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from wdsproc.codecs.first_use.child import main; main(sys.argv[1])"
)
# The reference engine of these codecs needs this package, from this extra. Any other needs transformers.
_PACKAGE_AND_EXTRA = {
    "encodec": ("encodec", "encodec"),
    "speechtokenizer": ("speechtokenizer", "speechtokenizer"),
    "snac": ("snac", "snac"),
    "s3": ("onnxruntime", "s3"),
}
_ENCODEC_PACKAGE_RATE = 24000


class NoComparison(Exception):
    """The engines could not be compared. The message gives the cause and its remedy."""


def encode_as_publisher(settings: CodecSettings, info: StreamInfo, waves: Sequence[Wave]) -> list[np.ndarray]:
    """Return the reference engine's array for each wave, or raise NoComparison."""
    _require_packages(settings, info)
    reference = replace(settings, engine="reference", device="cpu", precision="fp32", kernels="auto")
    try:
        with tempfile.NamedTemporaryFile(prefix="wdsproc-check-") as request:
            pickle.dump((reference, info.weights_sha256, list(waves)), request)
            request.flush()
            answer = _run_child(request.name)
    except (OSError, TransferError) as error:
        raise NoComparison(f"the publisher's model did not run ({first_line(error)}). Mend that") from error
    if isinstance(answer, str):
        raise NoComparison(f"the publisher's model did not run ({answer}). Mend that")
    return answer


def _require_packages(settings: CodecSettings, info: StreamInfo) -> None:
    """Raise NoComparison if a package is plainly missing, which spares each job the start of a child."""
    package, extra = _PACKAGE_AND_EXTRA.get(settings.name, ("transformers", "transformers"))
    if package == "encodec" and info.sample_rate != _ENCODEC_PACKAGE_RATE:
        package = extra = "transformers"
    for name in (package, "torchaudio"):
        if sys.modules.get(name) is None and find_spec(name) is None:
            raise NoComparison(
                f"the publisher's model needs {name}, which is not installed. In a clone of wdsproc, run "
                f"pip install '.[{extra}]'"
            )


def _run_child(request_path: str) -> list[np.ndarray] | str:
    """Return the child's arrays, or else the cause of its failure."""
    command = [sys.executable, "-c", _CHILD_SCRIPT, request_path, *map(str, sys.path)]
    # The job has downloaded all files, and the child must read those very ones.
    environment = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    output = bytearray()
    with closing(ChildProcess(command, _MAX_SECONDS, environment)) as child:
        while chunk := child.read(1 << 16):
            output += chunk
        status, stderr = child.wait()
    if status == -signal.SIGKILL:
        return "its process was killed, probably for lack of memory"
    if status < 0:
        return f"its process crashed: {signal.strsignal(-status)}"
    if status > 0 or not output:
        return f"its process ended with status {status}: {stderr[-200:]}"
    return pickle.loads(output)
