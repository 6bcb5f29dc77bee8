import pytest
from webdataset.tariterators import base_plus_ext

from wdsproc import Problem
from wdsproc.samples.events import DroppedSample, Sample
from wdsproc.samples.grouping import drop_incomplete_samples, drop_repeated_keys, group_adjacent_members
from wdsproc.tar.keys import split_name
from wdsproc.tar.scanner import Member


def grouped(words):
    """Each word is a member's name, `name=content`, or `!` for damage."""
    items = []
    for offset, word in enumerate(words.split()):
        name, _, data = word.partition("=")
        items.append(Problem("hole", "") if word == "!" else Member(name, offset, len(data), data.encode()))
    shown = []
    for event in drop_repeated_keys(drop_incomplete_samples(group_adjacent_members(items))):
        if isinstance(event, Sample):
            shown.append(f"{event.key}({','.join(event.members)})")
        else:
            shown.append(f"-{event.problem.key}" if isinstance(event, DroppedSample) else event.code)
    return sorted(shown)


@pytest.mark.parametrize(
    "name", ["a.flac", "./a.en.flac", "v1.2/a.b.c", "音 声/é.json", "/abs/a.x", "u_1.5.wav"]
)
def test_keys_and_fields_are_webdatasets(name):
    assert split_name(name) == base_plus_ext(name)


def test_only_the_extension_is_put_in_lower_case():
    assert split_name("Dir/Key.enA.FLAC") == ("Dir/Key", "enA.flac")


@pytest.mark.parametrize(
    "name",
    ["._a.flac", "d/._a.flac", ".DS_Store", "README", "d/Thumbs.db", "__MACOSX/a.wav", "__meta__/a.x", "a."],
)
def test_junk_belongs_to_no_sample(name):
    assert split_name(name) is None


@pytest.mark.parametrize(
    "words, expected",
    [
        ("a.x ._a.y a.y b.x", "a(x,y) b(x) junk_member"),
        ("a.x README.md a.y", "a(x,y) junk_member"),
        ("a.x notice.txt notice.x license.x license.txt", "a(x) notice(txt,x) license(x,txt)"),
        ("a.x a.y b.x b.y !", "a(x,y) b(x,y) hole"),
        ("a.x a.y b.x !", "a(x,y) -b hole"),
        ("! a.y b.x b.y", "-a b(x,y) hole"),
        ("a.x ! b.y c.x c.y", "-a -b c(x,y) hole"),
        ("a.x ! b.y", "-a -b hole"),
        ("a.x b.x !", "a(x) b(x) hole"),
        ("a.x a.x a.y", "a(x,y) repeated_member"),
        ("a.x a.y b.x=1 b.x=2 b.y", "a(x,y) -b b(x,y) repeated_member repeated_key"),
        ("a.x a.y b.x b.y a.x a.y", "a(x,y) b(x,y) -a repeated_key"),
        ("a.x b.x a.y", "a(x) b(x) -a scattered_sample"),
    ],
)
def test_grouping(words, expected):
    assert grouped(words) == sorted(expected.split())


def test_a_member_appended_anew_is_not_a_sample_by_itself():
    members = [Member(name, 0, 0, b"") for name in ("a.x", "a.y", "b.x", "b.y", "a.x")]
    assert (
        list(drop_incomplete_samples(group_adjacent_members(members)))[-1].problem.code == "incomplete_sample"
    )
