import io
import tarfile

import pytest
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.recordings import flipped
from devkit.scanning import scanned
from devkit.shards import tar_bytes
from tests.support.damage import DAMAGE, layout
from wdsproc.samples.events import Sample
from wdsproc.samples.grouping import drop_incomplete_samples, group_adjacent_members
from wdsproc.tar import skimming
from wdsproc.tar.skimming import skim

KEYS = [
    "a",
    "b",
    "./a",
    "v1.0/é",
    "",
    "d/",
    "README",
    "thumbs",
    "__MACOSX/a",
    "x__y",
    "a\nb",
    "n" * 120,
    "a.1",
]
FIELDS = ["flac", "FLAC", "json", "en.flac", "txt", "db", "", "x/y.z"]


@pytest.fixture(scope="module")
def skimmed(tmp_path_factory):
    path = tmp_path_factory.mktemp("skim") / "a.tar"

    def call(data):
        path.write_bytes(data)
        return skim(str(path))

    return call


@pytest.mark.parametrize(
    "key, format",
    [
        ("a", tarfile.USTAR_FORMAT),
        ("folder.1/" * 15, tarfile.USTAR_FORMAT),
        ("n" * 120, tarfile.GNU_FORMAT),
        ("音", tarfile.PAX_FORMAT),
    ],
)
def test_it_vouches_for_a_plain_tar(skimmed, monkeypatch, key, format):
    monkeypatch.setattr(skimming, "_HEADERS_AT_ONCE", 3)
    members = {f"{key}{n}.{field}": b"x" * 256 * n for n in range(5) for field in ("FLAC", "json")}
    assert skimmed(tar_bytes(members, format)) == (5, {"flac", "json"})


def test_the_times_that_webdataset_writes_are_checked_too(skimmed):
    buffer = io.BytesIO()
    with wds.TarWriter(buffer, mtime=1700000000.25) as writer:
        for n in range(3):
            writer.write({"__key__": str(n), "a": b"1" * 700 * n, "b": b"2"})
    data = buffer.getvalue()
    assert skimmed(data) == (3, {"a", "b"})
    last = layout(data)["2.b"][0]
    assert [skimmed(flipped(data, last + at)) for at in (3, 512, 1024 + 3)] == [None] * 3


def test_it_vouches_for_no_damaged_tar(skimmed):
    assert [kind for kind, (data, _, _) in DAMAGE.items() if skimmed(data)] == []


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(KEYS), min_size=1, max_size=3),
    st.lists(st.sampled_from(FIELDS), min_size=1, max_size=2),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_the_scanner_agrees_with_whatever_it_vouches_for(skimmed, keys, fields, format):
    data = tar_bytes([(f"{key}.{field}", b"1") for key in keys for field in fields], format)
    if plain := skimmed(data):
        members, problems = scanned(data)
        events = list(drop_incomplete_samples(group_adjacent_members([*members, *problems])))
        assert all(isinstance(event, Sample) for event in events)
        assert [set(sample.members) for sample in events] == [plain.fields] * plain.samples
