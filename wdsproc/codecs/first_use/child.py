"""The child process that `publisher.py` starts. It encodes a few clips with the reference engine."""

import os
import pickle
from contextlib import suppress
from pathlib import Path

import numpy as np

from wdsproc.core.errors import WdsprocError, first_line


def main(request_path: str) -> None:
    """Write to standard output the pickled arrays for a request, or the cause of the failure."""
    with suppress(OSError):  # If memory runs out, Linux should end this process and spare the job.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with open(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Whatever a package prints must stay out of the answer.
        answer: list[np.ndarray] | str
        try:
            answer = _encode(Path(request_path))
        except WdsprocError as error:
            answer = first_line(error)
        except Exception as error:  # A publisher's package can raise anything.
            answer = f"{type(error).__name__}: {first_line(error)}"
        pickle.dump(answer, output)
    os._exit(0)  # Shutting torch down would keep the job waiting.


def _encode(request_path: Path) -> list[np.ndarray]:
    from wdsproc.codecs.encoder import Encoder

    settings, weights_sha256, waves = pickle.loads(request_path.read_bytes())
    encoder = Encoder([settings])
    if encoder.infos[0].weights_sha256 != weights_sha256:
        raise WdsprocError("the weights have changed since the job loaded them")
    (arrays,) = encoder(waves)
    return arrays
