"""From token shards to the files that existing trainers read."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.ranks import Rank, find_rank, under_torchrun
from wdsproc.core.text import count
from wdsproc.core.version import VERSION
from wdsproc.exporting.delivery import delivery_for
from wdsproc.exporting.dividing import Divider
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.holdout import Holdout
from wdsproc.exporting.hub import check_repository, push_to_hub
from wdsproc.exporting.registry import FORMATS, WITH_A_TEMPLATE
from wdsproc.exporting.replacing import DeliveryRefused
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.steps import Steps
from wdsproc.exporting.tokens import TokenFolder
from wdsproc.folder.output import open_folder
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.tasks import as_leader
from wdsproc.runtime.team import open_team
from wdsproc.storage.registry import is_local
from wdsproc.storage.scratch import disk_errors
from wdsproc.storage.sources import Transfer

_WORTH_KEEPING = 1 << 30  # bytes of shards, whose export then waits for --overwrite


def export(
    tokens: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    split: str | None = None,
    streams: Sequence[str] = (),
    parts: int = FormatOptions.parts,
    codebook_first: bool = FormatOptions.codebook_first,
    overwrite: bool = False,
    push: str | None = None,
    subset: str | None = None,
    private: bool = False,
    progress: bool = False,
    transfer: Transfer = Transfer(),
    where: str | None = None,
    template: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    length: int | None = None,
    pack: bool = False,
    holdout: str | None = None,
    ref_audio: str | None = None,
    workers: int | None = None,
    all_ranks: bool = False,
    announce: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Write the finished shards of the folder `tokens` to the folder `out`.

    The options are the flags of the same names. Returns what `--json` prints. If shards are still
    missing, `complete` is false, `exit_code` is 1, and nothing is pushed. With `all_ranks`, every rank of
    torchrun must make the same call, and they share the work. Rank 0 then calls `announce` with the result.
    """
    with open_team(find_rank() if all_ranks and under_torchrun() else Rank()) as team, ExitStack() as held:
        format = format or ("parquet" if template else "")
        layout = FormatOptions(parts, codebook_first, template, tokenizer, length, pack, ref_audio)
        kind, share = _format_for(format, layout), None if holdout is None else Holdout.parse(holdout)
        if split is not None and not re.fullmatch(r"\w[\w.-]*", split):
            raise UsageError(f"--split {split!r} cannot name a file: use letters, digits, - and _")
        if (push and not (kind.PUSHES and is_local(os.fspath(out)))) or (not push and (subset or private)):
            raise UsageError(
                "--subset and --private go with --push, and --push with --format parquet and a local -o"
            )
        repository = as_leader(team, lambda: check_repository(push, private) if push else None)
        delivery = delivery_for(os.fspath(out), overwrite, transfer)
        source = TokenFolder(
            open_folder(tokens, transfer), split, (streams,) if isinstance(streams, str) else streams
        )
        form = kind(source, layout)
        divider, digest = Divider(source, form, where, share), _digest(form, format, split, where, share)

        def conclude(finish: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            result = {"out": delivery.url, "format": format} | finish() | _state_of(source)
            result["pushed"] = None if source.missing else repository
            if result["pushed"]:
                push_to_hub(
                    Path(delivery.url).absolute(),
                    result["pushed"],
                    subset or "default",
                    private,
                    bool(template),
                )
            if announce:
                announce(result)
            return result

        with disk_errors(delivery.url):
            work, leaders = as_leader(team, lambda: (delivery.begin(digest, split, held), digest))
            if leaders != digest:
                raise UsageError(
                    f"the ranks see different shards in {source.folder_state.url}, or different settings"
                )
            delivery.join(work)
            try:
                with closing(Progress(team, len(source.shards), progress)) as bar:
                    finish = Steps(form, divider, delivery, team, workers, bar)()
                return as_leader(team, lambda: conclude(finish))
            except (UsageError, DataError) as error:  # which the same command would meet again
                size = sum(source.folder_state.receipt_summaries[name].size or 0 for name in source.shards)
                if team.rank.world_size == 1 and not (
                    isinstance(error, DeliveryRefused) and size > _WORTH_KEEPING
                ):
                    delivery.discard()
                raise


def _format_for(name: str, layout: FormatOptions) -> type[Format]:
    if name not in FORMATS:
        raise UsageError(f"--format must be one of {', '.join(FORMATS)}")
    kind = (WITH_A_TEMPLATE if layout.template else FORMATS)[name]
    for option in (field.name for field in fields(layout)):
        if getattr(layout, option) != getattr(FormatOptions, option) and option not in kind.OPTIONS:
            flag, possible = f"--{option.replace('_', '-')}", option in WITH_A_TEMPLATE[name].OPTIONS
            how = " with a template" * (option in FORMATS[name].OPTIONS)
            raise UsageError(
                f"{flag} needs --template" if possible else f"{flag} does not apply to --format {name}{how}"
            )
    if layout.parts < 1:
        raise UsageError("--parts must be 1 or more")
    return kind


def _digest(form: Format, *settings: Any) -> str:
    """Of all that decides the export's bytes."""
    source, receipt_summaries = form.tokens, form.tokens.folder_state.receipt_summaries
    shards = [(name, source.split_of(name), receipt_summaries[name].sha256) for name in source.shards]
    facts = (VERSION, settings, form.settings(), shards, source.missing, source.streams)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _state_of(source: TokenFolder) -> dict[str, Any]:
    if damaged := [
        name for name in source.shards if source.folder_state.receipt_summaries[name].status == "damaged"
    ]:
        source.note(f"{count(len(damaged), 'shard')} came from damaged sources, such as {damaged[0]}")
    return {
        "complete": not source.missing,
        "exit_code": 1 if source.missing else 0,
        "streams": [stream.name for stream in source.streams],
        "missing_shards": source.missing,
        "notes": list(source.notes),
    }
