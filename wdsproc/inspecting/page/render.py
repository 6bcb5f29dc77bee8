"""Rendering the template `report.html` into one page that needs no script and no other file."""

import base64
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from wdsproc.core.problems import KINDS
from wdsproc.core.text import count, duration
from wdsproc.core.version import VERSION
from wdsproc.folder.state import FolderState
from wdsproc.folder.summary import Summary
from wdsproc.inspecting.page.chart import histogram
from wdsproc.inspecting.page.facts import MAX_NAMED, Facts, Tally
from wdsproc.inspecting.page.findings import Finding, percent

WavOrReason = bytes | str
"""The bytes of a WAV file, or a sentence that says why there is none."""

# These are control characters, lone surrogates, and the marks that change the direction of text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Excerpt:
    """One recording that the page can play.

    Attributes:
        field: The recording's audio field in its sample.
        sounds: The source, and what each decoder makes of its codes, by the title of their column.
    """

    shard: str
    key: str
    field: str
    caption: str
    sounds: dict[str, WavOrReason]


def render_page(
    folder_state: FolderState,
    summary: Summary,
    facts: Facts,
    findings: Sequence[Finding],
    excerpts: Sequence[Excerpt],
) -> str:
    """Return the page. Users' text stays text: markup is escaped, and control characters are spelled out."""
    template = _make_environment().get_template("report.html")
    page = template.render(
        name=os.path.basename(os.path.abspath(summary.out)),
        tables=folder_state.tables,
        summary=summary,
        recipe=folder_state.recipe,
        recipe_text=json.dumps(folder_state.recipe.to_json(), indent=1, ensure_ascii=False),
        latest_run=folder_state.runs[0] if folder_state.runs else None,
        facts=facts,
        findings=findings,
        excerpts=excerpts,
        left_out=sorted(facts.left_out.items(), key=_rejected_and_commonest_first),
        advice=KINDS,
        max_named=MAX_NAMED,
        version=VERSION,
    )
    return _UNPRINTABLE.sub(_spell_out, page)


def _make_environment() -> jinja2.Environment:
    """Set Jinja up to escape every value and refuse unknown names, with the template's filters."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        comma="{:,}".format,
        count=count,
        percent=percent,
        duration=duration,
        histogram=histogram,
        log2=math.log2,
        base64=lambda data: base64.b64encode(data).decode(),
    )
    return environment


def _rejected_and_commonest_first(entry: tuple[tuple[str, str], Tally]) -> tuple[bool, int]:
    (outcome, _), tally = entry
    return outcome != "rejected", -tally.count


def _spell_out(match: re.Match[str]) -> str:
    """Return the matched character as Python would escape it, without the quotes."""
    return ascii(match[0])[1:-1]
