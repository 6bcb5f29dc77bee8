"""One page about an output folder, for the person who must decide whether to train on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.folder.output import open_folder
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import token_field
from wdsproc.folder.summary import folder_summary
from wdsproc.inspecting.listening import require_writable
from wdsproc.inspecting.models import Vocoder, require_codecs, wav_bytes
from wdsproc.inspecting.originals import ChosenRows, Originals, choose_samples
from wdsproc.inspecting.page.facts import MAX_NAMED, gather
from wdsproc.inspecting.page.findings import findings, removable
from wdsproc.inspecting.page.render import Excerpt, render
from wdsproc.inspecting.settings import MAX_CLIP_SECONDS, MAX_SHARDS
from wdsproc.samples.captions import captions_of, main_caption, recording_name
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import write_atomically
from wdsproc.storage.sources import Transfer


def report(
    out: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    clips: int = 0,
    max_shards: int = MAX_SHARDS,
    seed: int = 0,
    sources: Shards | None = None,
    codecs: Sequence[CodecSettings] = (),
    device: str | None = None,
    transfer: Transfer = Transfer(),
) -> dict[str, Any]:
    """Write the page to `path`, and return its main figures. `exit_code` is 1 if a shard fails its receipt.

    Codebooks and captions are counted in at most `max_shards` shards; all else covers the whole folder.
    `clips` samples can be played. `sources` and `codecs` say where their shards and weights now are.
    """
    if clips < 0 or max_shards < 1:
        raise UsageError("--clips must be 0 or more, and --max-shards 1 or more")
    require_writable(path)
    folder_state = open_folder(out, transfer)
    if clips:
        require_codecs(folder_state)
    vocoders = {
        name: Vocoder(folder_state, name, codecs, device) for name in folder_state.recipe.streams if clips
    }
    originals = Originals(folder_state, sources if clips else None, transfer)
    summary, facts = folder_summary(folder_state), gather(folder_state, max_shards, seed)
    excerpts: list[Excerpt] = []
    if clips:
        names = [name for name in folder_state.finished if name not in facts.unreadable]
        chosen = choose_samples(folder_state, names, clips, seed, MAX_CLIP_SECONDS)
        with closing(originals):
            for name, receipt in folder_state.receipts(chosen):
                sounds = _source_sounds(originals, receipt, chosen[name])
                excerpts += _excerpts(folder_state, name, chosen[name], sounds, vocoders)
    found = [{"level": level, "text": text} for level, text in findings(summary, folder_state.recipe, facts)]
    found += [{"level": level, "text": text, "where": where} for level, text, where in removable(facts)]
    write_atomically(Path(path), render(folder_state, summary, facts, found, excerpts).encode())
    return {
        "path": os.fspath(path),
        "findings": found,
        "hours": {
            title.lower(): {k: s / 3600 for k, s in each.most_common(MAX_NAMED)}
            for title, each in facts.speakers.items()
        },
        "exit_code": 1 if facts.unreadable else 0,
        "shards": summary.shards,
        "samples": summary.samples,
        "audio_seconds": summary.audio_seconds,
        "rejects": summary.rejects,
        "shards_read": facts.shards_read,
        "codebooks": {name: codes.codebooks() for name, codes in facts.codes.items()},
        "captions": {"total": facts.captions, "cut": facts.cut.count, "samples_without": facts.uncaptioned},
        "clips": len(excerpts),
    }


def _source_sounds(
    originals: Originals, receipt: Receipt, rows: ChosenRows
) -> dict[tuple[str, str], bytes | str]:
    """By key and audio field, a WAV file or the reason why there is none."""
    found: dict[tuple[str, str], bytes | str] = {}
    try:
        for key, audio, clip in originals.clips(receipt, rows):
            found[key, audio] = wav_bytes(clip.wave, clip.rate)
    except (TransferError, DataError) as error:
        reason = f"{error} (see --sources)"
        return {(key, audio): reason for key, row in rows.items() for audio in row.source} | found
    return found


def _excerpts(
    folder_state: FolderState,
    name: str,
    rows: ChosenRows,
    originals: dict[tuple[str, str], bytes | str],
    vocoders: dict[str, Vocoder],
) -> Iterator[Excerpt]:
    names = folder_state.recipe.caption_fields
    for key, sample in folder_state.samples_by_key(name, rows).items():
        documents = sample.documents(names)
        for audio, source in rows[key].source.items():
            caption = main_caption(captions_of(documents, names, recording_name(audio)))
            sounds = {"Source": originals[key, audio]}
            for kind, vocoder in vocoders.items():
                codes = folder_state.axes.stream(token_field(audio, kind), True).array(sample)
                sound = wav_bytes(vocoder(codes, source), vocoder.rate) if vocoder else "It has no decoder."
                sounds[f"From {kind}"] = sound
            yield Excerpt(name, key, audio, caption, sounds)
