"""Find the stream of a folder that a template or a format takes, and check that its codes fit."""

from collections.abc import Sequence

from wdsproc.core.errors import UsageError
from wdsproc.folder.streams import Stream
from wdsproc.sequences.frames.spec import FrameSpec
from wdsproc.sequences.spec import TemplateSpec


def choose_stream(streams: Sequence[Stream], codecs: Sequence[str], needed_by: str) -> Stream:
    """Return the only stream of codes that comes from one of `codecs`, or from any codec if that is empty.

    `needed_by` is the subject of the error message, such as "this format".
    """
    candidates = [stream for stream in streams if stream.is_codes and (not codecs or stream.kind in codecs)]
    if not candidates:
        wanted = " or ".join(codecs) or "a codec"
        names = ", ".join(stream.name for stream in streams)
        raise UsageError(f"{needed_by} needs the codes of {wanted}, and does not fit {names}")
    if len(candidates) > 1:
        names = ", ".join(stream.name for stream in candidates)
        raise UsageError(f"{needed_by} takes one stream: choose one of {names} with --streams")
    return candidates[0]


def find_codebook_shape(name: str, spec: TemplateSpec | FrameSpec, stream: Stream) -> tuple[int, int]:
    """Return the number of codebooks and their size. A template may state what the recipe does not."""
    stored_codebooks = stream.recipe.codebooks if stream.recipe else None
    codebooks = stored_codebooks or spec.codebooks
    size = stream.codebook_size or spec.codebook_size
    if not codebooks or not size:
        raise UsageError(
            f"the recipe does not say how many codes {stream.name} has: "
            "state `codebooks` and `codebook_size` in a template file"
        )
    wanted_codebooks = spec.codebooks or codebooks
    wanted_size = spec.codebook_size or size
    if wanted_codebooks != codebooks or wanted_size != size:
        advice = ""
        if stream.is_residual and wanted_size == size:
            advice = f": tokenize into a new folder with --codebooks {wanted_codebooks}"
        raise UsageError(
            f"the template {name} needs {wanted_codebooks} rows of {wanted_size} codes,"
            f" and does not fit this {stream.name}, which has {codebooks} of {size}{advice}"
        )
    return codebooks, size
