"""The report as one HTML page that needs no script and no other file. `report.html` is its template."""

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
from wdsproc.inspecting.page.facts import MAX_NAMED, Facts
from wdsproc.inspecting.page.findings import percent

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Excerpt:
    """One recording to play. `sounds` has, by title, a WAV file or the reason why there is none."""

    shard: str
    key: str
    field: str
    caption: str
    sounds: dict[str, bytes | str]


def render(
    folder_state: FolderState,
    summary: Summary,
    facts: Facts,
    found: Sequence[dict[str, str]],
    excerpts: Sequence[Excerpt],
) -> str:
    """Users' text stays text: markup is escaped, and control characters are spelled out."""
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
    page = environment.get_template("report.html").render(
        name=os.path.basename(os.path.abspath(summary.out)),
        summary=summary,
        recipe=folder_state.recipe,
        recipe_text=json.dumps(folder_state.recipe.to_json(), indent=1, ensure_ascii=False),
        run=next(iter(folder_state.runs), None),
        facts=facts,
        findings=found,
        excerpts=excerpts,
        left_out=sorted(facts.left_out.items(), key=lambda item: (item[0][0] != "rejected", -item[1].count)),
        advice=KINDS,
        max_named=MAX_NAMED,
        version=VERSION,
    )
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], page)
