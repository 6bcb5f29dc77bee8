"""The `export` function: it checks the options, takes the export through its steps, and reports on it."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.ranks import Rank, find_rank, under_torchrun
from wdsproc.core.text import count
from wdsproc.core.version import VERSION
from wdsproc.exporting.choosing import ChoiceSettings, Chooser
from wdsproc.exporting.delivery import Delivery, open_delivery
from wdsproc.exporting.dividing import Division
from wdsproc.exporting.formats.base import Format
from wdsproc.exporting.hub import DEFAULT_SUBSET, check_repository, push_to_hub
from wdsproc.exporting.registry import DEFAULT_WITH_TEMPLATE, FORMATS
from wdsproc.exporting.replacing import DeliveryRefused
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.steps import ExportTotals, Steps
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder.holdout import Holdout
from wdsproc.folder.mixing import Paths, check_weights, list_paths, list_tables
from wdsproc.folder.output import open_folder
from wdsproc.folder.overlays.laying import lay_tables_over
from wdsproc.folder.state import FolderState
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.tasks import run_on_leader
from wdsproc.runtime.team import Team, open_team
from wdsproc.storage.lists import Shards
from wdsproc.storage.registry import is_local, make_absolute
from wdsproc.storage.scratch import translate_disk_errors
from wdsproc.storage.sources import Transfer

# A refused export of more shard bytes than this is kept, so that a rerun with --overwrite only delivers it.
_BYTES_WORTH_KEEPING = 1 << 30


class _LeaderStart(NamedTuple):
    """Where the leader has begun the export, and the digest of the shards and settings that it sees."""

    work_url: str
    digest: str


def export(
    tokens: Paths,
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
    mix: Sequence[float] | None = None,
    metadata: Paths | None = None,
    codebooks: int | None = None,
    prompt_from: str | None = None,
    turns_of: str | None = None,
    ref_audio: str | None = None,
    sources: Shards | None = None,
    workers: int | None = None,
    all_ranks: bool = False,
    announce: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Write the finished shards of the folder `tokens`, or of several folders, to the folder `out`.

    The options are the flags of the same names. Returns what `--json` prints. If shards are still
    missing, `complete` is false, `exit_code` is 1, and nothing is pushed. With `all_ranks`, every rank of
    torchrun must make the same call, and they share the work. Rank 0 then calls `announce` with the result.
    """
    rank = Rank()
    if all_ranks and under_torchrun():
        rank = find_rank()
    format_name = format or ""
    if template and not format:
        format_name = DEFAULT_WITH_TEMPLATE
    if isinstance(streams, str):
        streams = (streams,)
    options = FormatOptions(
        parts=parts,
        codebook_first=codebook_first,
        template=template,
        tokenizer=tokenizer,
        length=length,
        pack=pack,
        prompt_from=prompt_from,
        turns_of=turns_of,
        ref_audio=ref_audio,
        sources=sources,
    )

    with open_team(rank) as team, ExitStack() as cleanup:
        format_class = _load_format(format_name, options)
        urls = list_paths(tokens)
        choice_settings = _check_choice(where=where, holdout=holdout, mix=mix, folder_count=len(urls))
        _check_split_name(split)
        _check_push_options(format_class, out, push=push, subset=subset, private=private)
        repository = None
        if push:
            repository = run_on_leader(team, lambda: check_repository(push, private), str)

        delivery = open_delivery(os.fspath(out), overwrite, transfer)
        overlaid = lay_tables_over(_open_folders(urls, transfer), list_tables(metadata), transfer)
        token_folders = TokenFolders(
            overlaid.folder_states, split, streams, codebooks, is_mix=bool(choice_settings.mix)
        )
        for note in overlaid.notes:
            token_folders.warn(note)
        export_format = format_class(token_folders, options)
        token_folders.check_streams()
        chooser = Chooser(export_format, choice_settings)
        digest = _digest_export(export_format, settings=(format_name, split, choice_settings))

        def begin() -> _LeaderStart:
            return _LeaderStart(work_url=delivery.begin(digest, split, cleanup), digest=digest)

        def conclude(steps: Steps, division: Division) -> dict[str, Any]:
            """Do the leader's share: finish the export, push it, and announce the result."""
            totals = steps.finish(division)
            result = _make_result(delivery.url, format_name, totals, token_folders)
            result["pushed"] = None
            if repository and not token_folders.missing:
                push_to_hub(
                    Path(delivery.url).absolute(),
                    repository,
                    subset=subset or DEFAULT_SUBSET,
                    private=private,
                    with_template=bool(template),
                )
                result["pushed"] = repository
            if announce:
                announce(result)
            return result

        with translate_disk_errors(delivery.url):
            start = run_on_leader(team, begin, _LeaderStart)
            if start.digest != digest:
                raise UsageError(
                    f"the ranks see different shards in {token_folders.url}, or different settings"
                )
            delivery.join(start.work_url)
            try:
                with closing(Progress(team, len(token_folders.shards), progress)) as bar:
                    steps = Steps(export_format, chooser, delivery, team=team, workers=workers, progress=bar)
                    division = steps.write_parts()
                return run_on_leader(team, lambda: conclude(steps, division), dict[str, Any])
            except (UsageError, DataError) as error:
                _discard_unless_useful(delivery, error, team, token_folders)
                raise


def _load_format(name: str, options: FormatOptions) -> type[Format[Any]]:
    """Return the class of a format, and refuse the options that it does not take."""
    if name not in FORMATS:
        raise UsageError(f"--format must be one of {', '.join(FORMATS)}")
    format_class = FORMATS[name].load(with_template=bool(options.template))
    for field in fields(options):
        is_given = getattr(options, field.name) != field.default
        if is_given and field.name not in format_class.OPTIONS:
            raise UsageError(_explain_unused_option(field.name, name))
    if options.parts < 1:
        raise UsageError("--parts must be 1 or more")
    return format_class


def _explain_unused_option(option: str, format_name: str) -> str:
    """Return the message for an option that the format does not take, or takes only in its other form."""
    flag = f"--{option.replace('_', '-')}"
    entry = FORMATS[format_name]
    if option in entry.load(with_template=True).OPTIONS:
        return f"{flag} needs --template"
    if option in ("prompt_from", "turns_of"):
        return f"{flag} needs --template and --format parquet, whose labels keep the loss off the context"
    if option in entry.load(with_template=False).OPTIONS:
        return f"{flag} does not apply to --format {format_name} with a template"
    return f"{flag} does not apply to --format {format_name}"


def _check_choice(
    where: str | None, holdout: str | None, mix: Sequence[float] | None, folder_count: int
) -> ChoiceSettings:
    if not folder_count:
        raise UsageError("export takes a folder of tokens, or a list of such folders")
    if where is not None and not isinstance(where, str):
        raise UsageError(f"where must be a condition as --where takes it, not {where!r:.80}")
    weights = None
    if mix is not None:
        check_weights(mix, folder_count, option="--mix")
        weights = tuple(map(float, mix))
    parsed_holdout = None if holdout is None else Holdout.parse(holdout)
    return ChoiceSettings(where=where, holdout=parsed_holdout, mix=weights)


def _open_folders(urls: list[str], transfer: Transfer) -> list[FolderState]:
    """Open the folders, and refuse one that is given twice, since each of its samples would come twice."""
    folder_states: dict[str, FolderState] = {}
    for url in urls:
        folder_state = open_folder(url, transfer)
        address = make_absolute(folder_state.url).rstrip("/")
        if is_local(address):
            address = os.path.realpath(address)
        if address in folder_states:
            raise UsageError(f"{url} is given twice: to give a folder more weight, use --mix")
        folder_states[address] = folder_state
    return list(folder_states.values())


def _check_split_name(split: str | None) -> None:
    if split is not None and not re.fullmatch(r"\w[\w.-]*", split):
        raise UsageError(f"--split {split!r} cannot name a file: use letters, digits, - and _")


def _check_push_options(
    format_class: type[Format[Any]],
    out: str | os.PathLike[str],
    push: str | None,
    subset: str | None,
    private: bool,
) -> None:
    cannot_push = push and not (format_class.PUSHES and is_local(os.fspath(out)))
    lacks_push = not push and (subset or private)
    if cannot_push or lacks_push:
        raise UsageError(
            "--subset and --private go with --push, and --push with --format parquet and a local -o"
        )


def _digest_export(export_format: Format[Any], settings: tuple[object, ...]) -> str:
    """Hash all that decides the export's bytes. A rerun takes up unfinished work only if this is the same."""
    tokens = export_format.tokens
    shards = [(shard, tokens.split_of(shard), tokens.digest_of(shard)) for shard in tokens.shards]
    inputs = (VERSION, settings, export_format.describe_settings(), shards, tokens.missing, tokens.streams)
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]


def _discard_unless_useful(delivery: Delivery, error: Exception, team: Team, tokens: TokenFolders) -> None:
    """Delete the unfinished work after an error that the same command would meet again.

    The work stays if other ranks share it, or if it is large and only its delivery was refused.
    """
    shard_bytes = sum(tokens.receipt_of(shard).size or 0 for shard in tokens.shards)
    is_worth_keeping = isinstance(error, DeliveryRefused) and shard_bytes > _BYTES_WORTH_KEEPING
    if team.rank.world_size == 1 and not is_worth_keeping:
        delivery.discard()


def _make_result(url: str, format_name: str, totals: ExportTotals, tokens: TokenFolders) -> dict[str, Any]:
    """Return what `--json` prints, apart from `pushed`."""
    damaged = [shard for shard in tokens.shards if tokens.receipt_of(shard).status == "damaged"]
    if damaged:
        tokens.note(f"{count(len(damaged), 'shard')} came from damaged sources, such as {damaged[0]}")

    format_totals = {}
    if totals.format_totals is not None:
        format_totals = msgspec.to_builtins(totals.format_totals)
    if totals.mix:
        format_totals["mix"] = msgspec.to_builtins(totals.mix)
    return {
        "out": url,
        "format": format_name,
        "samples": sum(totals.samples_by_split.values()),
        "splits": totals.samples_by_split,
        "left_out": totals.left_out,
        **format_totals,
        "filtered": totals.filtered,
        "complete": not tokens.missing,
        "exit_code": 1 if tokens.missing else 0,
        "streams": [stream.name for stream in tokens.streams],
        "missing_shards": tokens.missing,
        "notes": list(tokens.notes),
    }
