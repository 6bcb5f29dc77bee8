"""Reading a `.pt` file, which holds a dict of tensors, into the arrays of a sample."""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

from wdsproc.core.errors import DataError, first_line
from wdsproc.corpus.dropping import ColumnDropper
from wdsproc.corpus.reading.content import Content, read_file
from wdsproc.corpus.reading.recordings import make_field
from wdsproc.tar.writer import npy_bytes


def load_tensors(path: str, dropper: ColumnDropper) -> Content:
    """Turn each tensor into a member `NAME.npy` of the same shape, and each other value into metadata."""
    import torch

    content = Content(members={})
    for key, value in _unpickle_dict(read_file(path)).items():
        name = str(key)
        if dropper.drops(name):
            continue
        if not isinstance(value, torch.Tensor):
            content.metadata[name] = dropper.without_dropped(value, name)
            continue
        field = make_field(name, "npy")
        if field in content.members:
            raise DataError("bad_row", f"two of its tensors would be written as {field}")
        try:
            if value.dtype == torch.bfloat16:
                # numpy has no bfloat16, and float32 holds each of its values exactly.
                value = value.float()
            content.members[field] = npy_bytes(value.numpy(force=True))
        except (TypeError, RuntimeError) as error:
            raise DataError("bad_row", f"{name} cannot be an .npy: {first_line(error)}") from error
    if not content.members:
        raise DataError("bad_row", "it holds no tensor")
    return content


def _unpickle_dict(data: bytes) -> Mapping[Any, Any]:
    """Load what `torch.save` wrote, without running any code in it. A bare tensor is named `codes`."""
    import torch

    try:
        loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch names the class that it refuses only in its message. The row is rejected in either case.
        refused_class = re.search(r"GLOBAL ([\w.]+)", str(error))
        if refused_class:
            detail = f"it holds a {refused_class[1]}, and only tensors and plain values are safe to load"
        else:
            detail = "it is not a file of tensors from torch.save"
        raise DataError("bad_row", detail) from error
    except Exception as error:  # A damaged file raises whatever the unpickler trips over.
        raise DataError("bad_row", f"torch cannot load it: {first_line(error)}") from error
    if isinstance(loaded, torch.Tensor):
        return {"codes": loaded}
    if not isinstance(loaded, Mapping):
        raise DataError("bad_row", f"it holds a {type(loaded).__name__}, not a dict of tensors")
    return loaded
