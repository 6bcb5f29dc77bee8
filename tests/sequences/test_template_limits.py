"""YAML's aliases work in a template, but cannot make it fill the memory."""

import pytest

from wdsproc import UsageError
from wdsproc.core import limits
from wdsproc.sequences.spec import read_spec


def ten_levels(first, later):
    """Return YAML in which each level names the one before it ten times."""
    lines = [f"a0: &a0 {first}"]
    for level in range(1, 10):
        aliases = ", ".join([f"*a{level - 1}"] * 10)
        lines.append(f"a{level}: &a{level} {later.replace('ALIASES', aliases)}")
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        ten_levels("[lol]", "[ALIASES]"),
        ten_levels("[]", "[ALIASES]"),
        ten_levels("{x: 1}", "{<<: [ALIASES]}"),
        "row: &row [audio, *row]",
        f"text: [&long {'x' * 10_000}{', *long' * 200}]",
    ],
    ids=["lists", "empty lists", "merge keys", "recursive", "long text"],
)
def test_aliases_that_multiply_are_refused(tmp_path, text):
    path = tmp_path / "t.yaml"
    path.write_text(text)
    with pytest.raises(UsageError, match=r"t\.yaml .* aliases written out, .* limit of 1,048,576 characters"):
        read_spec(path)


def test_aliases_just_inside_the_limit_are_read(tmp_path):
    wording = "x" * (limits.TEMPLATE_LENGTH // 100 - 2)
    path = tmp_path / "t.yaml"
    path.write_text(f"<<: {{row: [text, audio]}}\ntext: [&long {wording}{', *long' * 99}]")
    assert read_spec(path).wordings == [wording] * 100
