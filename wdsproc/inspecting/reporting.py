"""The `report` command: one page about an output folder, for whoever must decide whether to train on it."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.overlays.laying import lay_tables_over
from wdsproc.folder.summary import Summary, summarize_folder
from wdsproc.inspecting.excerpts import make_excerpts
from wdsproc.inspecting.files import require_local_file
from wdsproc.inspecting.models import Vocoder, require_codecs
from wdsproc.inspecting.page.facts import MAX_NAMED, Facts
from wdsproc.inspecting.page.findings import Finding, list_findings
from wdsproc.inspecting.page.gathering import gather_facts
from wdsproc.inspecting.page.render import Excerpt, render_page
from wdsproc.inspecting.sampling import choose_samples
from wdsproc.inspecting.settings import MAX_CLIP_SECONDS, MAX_SHARDS
from wdsproc.runtime.originals import Originals
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import Transfer


def report(
    out: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    metadata: Shards | None = None,
    clips: int = 0,
    max_shards: int = MAX_SHARDS,
    seed: int = 0,
    sources: Shards | None = None,
    codecs: Sequence[CodecSettings] = (),
    device: str | None = None,
    transfer: Transfer = Transfer(),
) -> dict[str, Any]:
    """Write the page to `path`, and return its main figures. `exit_code` is 1 if a shard fails its receipt.

    Codebooks and captions are counted in at most `max_shards` shards, and all else covers the whole folder.
    The page can play `clips` samples. `sources` and `codecs` say where the input and the weights are, if they
    have moved. `metadata` names tables, whose rows are laid over the samples as `export` and `load` do.
    """
    if clips < 0 or max_shards < 1:
        raise UsageError("--clips must be 0 or more, and --max-shards 1 or more")
    require_local_file(path)
    overlaid = lay_tables_over([open_folder(out, transfer)], metadata or (), transfer)
    (folder_state,) = overlaid.folder_states

    # The decoders and the sources come first, so that a wrong flag fails before the whole folder is read.
    vocoders = {}
    originals = None
    if clips:
        require_codecs(folder_state)
        vocoders = {name: Vocoder(folder_state, name, codecs, device) for name in folder_state.recipe.streams}
        originals = Originals(folder_state, sources, transfer)

    summary = summarize_folder(folder_state)
    facts = gather_facts(folder_state, max_shards, seed)
    excerpts: list[Excerpt] = []
    if originals is not None:
        readable_names = [name for name in folder_state.finished if name not in facts.unreadable]
        rows_by_shard = choose_samples(
            folder_state, readable_names, max_samples=clips, seed=seed, max_seconds=MAX_CLIP_SECONDS
        )
        with closing(originals):
            excerpts = make_excerpts(folder_state, rows_by_shard, originals, vocoders)
    findings = list_findings(summary, folder_state.recipe, facts)
    findings += [Finding("warn", f"In the tables: {note}.") for note in overlaid.notes]
    page = render_page(folder_state, summary=summary, facts=facts, findings=findings, excerpts=excerpts)
    write_atomically(Path(path), page.encode())
    figures = _main_figures(path, summary=summary, facts=facts, findings=findings, clips=len(excerpts))
    if folder_state.tables:
        figures["tables"] = list(folder_state.tables)
    return figures


def _main_figures(
    path: str | os.PathLike[str], summary: Summary, facts: Facts, findings: Sequence[Finding], clips: int
) -> dict[str, Any]:
    """Return the figures of the page that `report --json` prints."""
    hours = {}
    for title, seconds_by_label in facts.seconds_by_label.items():
        longest = seconds_by_label.most_common(MAX_NAMED)
        hours[title.lower()] = {label: seconds / 3600 for label, seconds in longest}
    codebooks = {}
    for stream_name, code_counts in facts.code_counts.items():
        codebooks[stream_name] = [codebook._asdict() for codebook in code_counts.summarize()]
    return {
        "path": os.fspath(path),
        "findings": [finding.to_json() for finding in findings],
        "hours": hours,
        "exit_code": 1 if facts.unreadable else 0,
        "shards": summary.shards,
        "samples": summary.samples,
        "audio_seconds": summary.audio_seconds,
        "rejects": summary.rejects,
        "shards_read": facts.shards_read,
        "codebooks": codebooks,
        "captions": {
            "total": facts.captions,
            "cut": facts.cut_captions.count,
            "samples_without": facts.uncaptioned_samples,
        },
        "clips": clips,
    }
