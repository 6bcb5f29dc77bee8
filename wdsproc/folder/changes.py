"""Whether the sources of finished shards are still what was read. Padding hides most changes in size."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice
from wdsproc.core.text import count
from wdsproc.folder.receipts import Brief
from wdsproc.folder.runs import Comparison
from wdsproc.folder.survey import Survey
from wdsproc.storage.registry import backend_for, is_local, open_source
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source, Transfer

_READERS = 16


def compare_sources(
    survey: Survey, sources: Sequence[Source], receipts: Mapping[str, Brief], transfer: Transfer
) -> Comparison:
    """`receipts` are the sources' own, by name. A source is read only if its stamp is new and it has none."""
    confirmed = {pair for each in survey.comparisons for pair in each.confirmed.items()}
    found, unsure, to_read = Comparison(), [], []
    with ThreadPoolExecutor(_READERS) as pool:
        sources = [source for source in sources if source.name in survey.finished]
        asked = {s.name: pool.submit(_with_size, s, transfer) for s in sources if s.size is None}
        for source in (asked[each.name].result() if each.name in asked else each for each in sources):
            name, brief, theirs = source.name, survey.finished[source.name], receipts.get(source.name)
            if (
                source.size not in (None, brief.source_size)
                or source.table_version != brief.source_table_version
            ):
                changed = True
            elif theirs and brief.source_sha256:
                changed = theirs.sha256 != brief.source_sha256
            elif source.stamp and brief.source_xxh3:
                changed = False
                if source.stamp != brief.source_stamp and (name, (brief.run, source.stamp)) not in confirmed:
                    to_read.append(source)
            else:  # a stream, a source out of reach, or a receipt of release 1
                changed = theirs is not None and theirs.finished > brief.started
                older = source.stamp and is_local(source.url) and os.path.getmtime(source.url) < brief.started
                unsure += [] if theirs or older else [source]
            if changed:
                found.outdated[name] = brief.run
        if to_read:
            notice(f"reading {count(len(to_read), 'source')} with a new stamp, to see which have changed")
        for source, digest in zip(
            to_read, pool.map(lambda s: content_hash(s, transfer), to_read), strict=True
        ):
            brief = survey.finished[source.name]
            if digest == brief.source_xxh3:
                found.confirmed[source.name] = (brief.run, source.stamp)
            elif digest:
                found.outdated[source.name] = brief.run
            else:
                unsure.append(source)
    if unsure:
        notice(
            f"cannot tell whether the sources of {count(len(unsure), 'finished shard')} have changed, "
            f"such as {unsure[0].shown}; if they have, pass --redo all"
        )
    return found


def dropped_sources(survey: Survey, homes: Iterable[Survey]) -> list[str]:
    """The shards made from one that a later `pack` has removed, whose samples are now in others, or gone.

    A home that is younger than the shard was deleted and made anew, and the tokens may be all that is left.
    """
    dropped, unsure = list[str](), list[str]()
    for home in {each.url: each for each in homes}.values():
        for name, url in survey.planned.items():
            path, brief = url.removeprefix(f"{home.url}/"), survey.briefs.get(name)
            # Any other name is that of a tar which the user put there, and has deleted.
            packed = path != url and re.fullmatch(r"(.*/)?\d{6}\.tar", path)
            if packed and path not in home.listing and path.removesuffix(".tar") not in home.planned:
                (unsure if brief and brief.run < home.first_run else dropped).append(name)
    if unsure:
        notice(
            f"{survey.url} keeps {count(len(unsure), 'shard')} whose source is gone, such as {unsure[0]}; "
            "if those samples were packed again, they are now there twice: use a new output folder"
        )
    return dropped


def _with_size(source: Source, transfer: Transfer) -> Source:
    try:
        size, stamp = backend_for(source.url, transfer).size(source.url)
    except TransferError:
        return source
    return replace(source, size=size, stamp=stamp)


def content_hash(source: Source, transfer: Transfer) -> str | None:
    def attempt() -> str:
        digest = xxhash.xxh3_128()
        with open_source(source, transfer) as incoming:
            for block in incoming.blocks():
                digest.update(block)
        return digest.hexdigest()

    try:
        return retried(attempt, transfer.retries)
    except TransferError:
        return None
