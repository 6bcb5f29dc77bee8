"""Reading a `.pt` file, which is a dict of tensors, into a sample's arrays."""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

from wdsproc.core.errors import DataError, first_line
from wdsproc.corpus.content import Content, read_file
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.recordings import field_for
from wdsproc.tar.writer import npy_bytes


def load_tensors(path: str, origin: CorpusSource) -> Content:
    import torch

    content = Content({})
    for name, value in _entries(read_file(path)).items():
        if origin.dropper.drops(str(name)):
            continue
        if not isinstance(value, torch.Tensor):
            content.metadata[str(name)] = origin.dropper.without_dropped(value, str(name))
            continue
        field = field_for(str(name), "npy")
        if field in content.members:
            raise DataError("bad_row", f"two of its tensors would be written as {field}")
        try:
            # numpy has no bfloat16, and float32 holds each of its values exactly.
            tensor = value.float() if value.dtype == torch.bfloat16 else value
            content.members[field] = npy_bytes(tensor.numpy(force=True))
        except (TypeError, RuntimeError) as error:
            raise DataError("bad_row", f"{name} cannot be an .npy: {first_line(error)}") from error
    if not content.members:
        raise DataError("bad_row", "it holds no tensor")
    return content


def _entries(data: bytes) -> Mapping[Any, Any]:
    import torch

    try:
        loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        why = f"it holds a {found[1]}, and only tensors and plain values are safe to load" if found else None
        raise DataError("bad_row", why or "it is not a file of tensors from torch.save") from error
    except Exception as error:  # a damaged file raises whatever the unpickler trips over
        raise DataError("bad_row", f"torch cannot load it: {first_line(error)}") from error
    if isinstance(loaded, torch.Tensor):
        return {"codes": loaded}
    if not isinstance(loaded, Mapping):
        raise DataError("bad_row", f"it holds a {type(loaded).__name__}, not a dict of tensors")
    return loaded
