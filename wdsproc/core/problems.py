"""What can be wrong with data. The codes are stable: scripts match on them."""

from dataclasses import dataclass, replace
from typing import Any

from wdsproc.core.errors import DataError

_FETCH = "Fetch or make the shard again, or keep its whole samples with `wdsproc repair`."
_REWRITE = "Rewrite the shard with `wdsproc repair`."
_REPLACE = "Replace the sample, or drop it with `wdsproc repair`."
_SPLIT = "Split or shrink the sample, or drop it with `wdsproc repair`."

# Each table maps a code to what to do about it.
DAMAGE = {
    "empty_file": _FETCH,
    "zeros_only": _FETCH,
    "not_a_tar": "Check the address and your access, and fetch the shard again.",
    "truncated": _FETCH,
    "no_end_marker": _FETCH,
    "bad_header": _FETCH,
    "hole": _FETCH,
    "data_after_end": _REWRITE,
    "restarted_download": _FETCH,
    "bad_compression": _FETCH,
    "repeated_member": _REWRITE,
    "repeated_key": _REWRITE,
    "scattered_sample": _REWRITE,
    "broken_member": _FETCH,
    "incomplete_sample": _FETCH,
    "hash_mismatch": "Run the job that wrote it again, with --redo corrupt.",
}
BAD_SAMPLE = {
    "undecodable_audio": _REPLACE,
    "unsupported_audio": "Convert it to FLAC at one rate. `wdsproc repair` keeps it as it is.",
    "empty_audio": _REPLACE,
    "non_finite_audio": _REPLACE,
    "truncated_audio": _REPLACE,
    "flac_md5_mismatch": _REPLACE,
    "flac_length_mismatch": _REPLACE,
    "bad_json": _REPLACE,
    "bad_npy": _REPLACE,
    "bad_text": _REPLACE,
    "bad_image": _REPLACE,
    "missing_audio": _REPLACE,
    "over_limit": _SPLIT,
    "field_clash": "Choose one recording with --audio-fields, or rename the member.",
    "too_short_for_model": "Leave such clips out with --min-seconds.",
    "too_long_for_model": "Cut such recordings with --cut vad, or leave them out with --max-seconds.",
    "bad_segment": "Mend its start, end or channel in the table.",
    "no_metadata": "Give it one row in the table, and see that each shard is paired with its own table.",
    "incomparable_value": "Mend the value, or have --where deal with it as text.",
    "bad_row": "Mend the row or the file that it names.",
}
FILTERED = {
    "below_min_seconds": "Lower --min-seconds to keep it.",
    "above_max_seconds": "Raise --max-seconds to keep it, or pass --cut vad.",
    "not_chosen": "Change --where to keep it.",
    "no_speech": "Leave out --cut to keep it.",
    "no_segments": "Give it segments in the table to keep it.",
    "skipped_row": "Clear `_skipme` in its row to keep it.",
    "moved": "Nothing: another shard of the folder holds it.",
}
FAILURE = {
    "transfer_failed": "Check the address and your access, and run the command again.",
    "bad_table": "Mend the shard's table, and run the command again.",
    "would_lose": "Put the source back as it was, or pass --redo changed.",
    "too_many_rejects": "Mend the source, or accept its rejects with --max-rejected.",
}
# Of samples that are written. A job's summary counts these.
CAUTION = {
    "unread_audio": "Listen to the file; if sound is missing, mend its header or split it.",
    "unsure_end": "Listen to its ends, or compare it with its source: it may be cut.",
    "channels_cancel": "Invert one channel, or choose one with a `channel` column in --metadata.",
    "above_full_scale": "Scale the sound to between -1 and 1.",
    "not_for_datasets": "Mend the value, or read the folder with `wdsproc.load` or webdataset.",
}
WARNING = CAUTION | {
    "needs_cut": "Tokenize it with --cut vad, or with its segments in --metadata.",
    "junk_member": _REWRITE,
    "link": _REWRITE,
    "skipped_member": "Pack the file itself, with `tar --dereference` and without `--sparse`.",
    "dots_in_name": "If these are separate samples, rename the files so that only the extension has a dot.",
    "fields_vary": "Make sure that your readers cope with missing fields.",
    "multi_member_compression": _REWRITE,
    "long_padding": "If the shard was not written with a large blocking factor, fetch it again.",
    "needs_wdsproc_decoder": "Convert the audio if other tools must read it with soundfile.",
    "text_encoding": "Name its encoding with --encoding, or save it as UTF-8 without a byte-order mark.",
    "unknown_image": "Make sure that your readers can open it, or replace the sample.",
    "count_mismatch": "Compare the shard with its source; if it is whole, correct sizes.json.",
    "bad_sizes_file": "Correct or delete sizes.json.",
    "unused_row": "Mend the row, or see that each shard is paired with its own table.",
    "records_unread": "Check your access, and run the command again.",
    "transfer_retried": "Nothing, unless it happens often.",
}
CAUTION_IN_WORDS = {
    "unread_audio": "with bytes or tracks that go unread and may be sound",
    "unsure_end": "that may be cut at one end",
    "channels_cancel": "whose channels cancel in the mono mix",
    "above_full_scale": "whose peak is far above full scale",
    "not_for_datasets": "that Hugging Face datasets cannot parse",
}
KINDS = DAMAGE | BAD_SAMPLE | FILTERED | FAILURE | WARNING


@dataclass(frozen=True)
class Problem:
    """One fault in the data, which travels with the samples.

    `offset` counts bytes in the uncompressed tar. A problem that is `tolerated` costs this job no sample.
    """

    code: str
    detail: str
    key: str | None = None
    offset: int | None = None
    tolerated: bool = False

    def __post_init__(self) -> None:
        if self.code not in KINDS:
            raise ValueError(f"{self.code!r} is not a problem code")

    @property
    def severity(self) -> str:
        return "warning" if self.tolerated or self.code in WARNING or self.code in FILTERED else "error"

    @property
    def advice(self) -> str:
        return KINDS[self.code]

    @property
    def is_damage(self) -> bool:
        """Tell whether the shard itself is at fault, rather than one sample's content."""
        return self.code in DAMAGE

    def __str__(self) -> str:
        return f"{self.code}{self._place()}: {self.detail}"

    def as_error(self, url: str) -> DataError:
        """Make the error that a handler gets for this problem in the shard at `url`."""
        return DataError(self.code, f"{url}{self._place()}: {self.detail}")

    def _place(self) -> str:
        """Say where the problem is, as in ` at byte 512, key a`. If that is not known, say nothing."""
        parts = []
        if self.offset is not None:
            parts.append(f"byte {self.offset}")
        if self.key is not None:
            parts.append(f"key {self.key}")
        return f" at {', '.join(parts)}" if parts else ""

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "key": self.key,
            "offset": self.offset,
            "detail": self.detail,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Problem":
        """Undo `to_json`. A severity that is not the code's own shows that the problem was tolerated."""
        problem = cls(code=data["code"], detail=data["detail"], key=data["key"], offset=data["offset"])
        return replace(problem, tolerated=data.get("severity", problem.severity) != problem.severity)
