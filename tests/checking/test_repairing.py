import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.scanning import HERE, codes, reports, write_all
from devkit.shards import audio, read_tar, tar_bytes
from tests.support.damage import DAMAGE, KEYS, MEMBERS, TAR, layout, members_of
from wdsproc import repair

# Unlike FLAC and JSON, these cannot prove themselves whole.
PLAIN = {
    f"k{n}.{field}": data
    for n in range(5)
    for field, data in (("wav", audio(0.05 + n / 100, n, format="WAV")), ("txt", b"caption %d" % n))
}


def repaired(*shards):
    with tempfile.TemporaryDirectory() as folder:
        source = write_all(Path(folder, "in"), dict(enumerate(shards)))
        assert repair(source, f"{folder}/out", run=HERE).exit_code == 0
        assert {report.status for report in reports(f"{folder}/out").values()} == {"ok"}
        return [read_tar(f"{folder}/out/{n}.tar") for n in range(len(shards))]


def harmed(data, kind, start, length):
    noise = random.Random(start).randbytes(length)
    middle, rest = {
        "cut": (b"", len(data)),
        "restart": (data, len(data)),
        "loss": (b"", start + length),
        "insertion": (noise, start),
    }[kind]
    return data[:start] + middle + data[rest:]


@settings(max_examples=25)
@given(
    st.sampled_from([MEMBERS, PLAIN]),
    st.sampled_from(["cut", "restart", "loss", "insertion"]),
    st.integers(0, 1 << 20),
    st.integers(1, 511),
)
def test_samples_clear_of_the_damage_are_kept_and_no_member_changes(members, kind, start, length):
    data = tar_bytes(members)
    places = layout(data)
    start = start * 7919 % max(place[2] for place in places.values())
    (kept,) = repaired(harmed(data, kind, start, length))
    stop = {"cut": len(data), "loss": start + length}.get(kind, start + 1)
    touched = {name.partition(".")[0] for name, (a, _, b) in places.items() if a < stop and start < b}
    keys = {name.partition(".")[0] for name in kept}
    assert kept == {name: data for name, data in members.items() if name.partition(".")[0] in keys}
    assert {name.partition(".")[0] for name in members} - keys <= (set() if kind == "restart" else touched)


def test_bad_samples_and_junk_go():
    bad = {"s01.flac": MEMBERS["s01.flac"][:-9], "s02.json": b"{", "._s05.json": b"1", "README.md": b"Hi"}
    members = {name: data for name, data in (MEMBERS | bad).items() if name != "s03.flac"}
    assert repaired(tar_bytes(members)) == [members_of(["s00", "s04", "s05"])]


def test_the_good_copy_of_a_repeat_is_kept():
    good, bad = ("s02.flac", MEMBERS["s02.flac"]), ("s02.flac", MEMBERS["s02.flac"][:-9])
    pairs = list(MEMBERS.items())
    before, text, after = pairs[:4], pairs[5], pairs[6:]
    orders = [
        [*before, bad, good, text, *after],
        [*before, good, bad, text, *after],
        [*before, bad, text, *after, good],
        [*before, bad, text, *after, good, text],
        [*before, good, text, *after, bad, text],
        [*before, good, ("s02.json", b"{"), text, *after],
    ]
    assert repaired(*map(tar_bytes, orders)) == [MEMBERS] * len(orders)


def test_two_recordings_under_one_key_are_never_mixed():
    other = [("s02.flac", audio(seed=9)), ("s02.json", b"{")]
    shard = tar_bytes([*(MEMBERS | {"s02.flac": b"bad"}).items(), *other])
    assert repaired(shard) == [members_of(set(KEYS) - {"s02"})]


def test_a_scattered_shard_that_is_also_cut_gives_no_halves():
    data = DAMAGE["sorted by field"][0]
    assert repaired(data[: layout(data)["s02.json"][0]]) == [members_of(KEYS[:2])]


def test_a_rare_field_costs_a_damaged_scattered_shard_nothing():
    members = dict(sorted((MEMBERS | {"s01.cls": b"3"}).items(), key=lambda item: item[0][4:]))
    assert repaired(tar_bytes(members) + b"junk") == [members]


def test_names_encodings_and_order_stay_as_they_are():
    members = {"./Z.FLAC": audio(), "./Z.Json": '"é"'.encode("utf-16"), "./a.flac": audio(), "./a.json": b"1"}
    assert list(repaired(tar_bytes(members))[0].items()) == list(members.items())


@pytest.mark.parametrize(
    ("text", "encoding"), [("привет", "cp1251"), ("表", "shift_jis"), ("a", "utf-16-le"), ("é", "utf-16-be")]
)
def test_text_in_another_encoding_is_copied_and_only_warned_of(tmp_path, text, encoding):
    members = {"a.flac": audio(), "a.json": f'"{text}"'.encode(encoding), "a.txt": text.encode(encoding)}
    assert repaired(tar_bytes(members)) == [members]
    report = reports(write_all(tmp_path / "in", {"0": tar_bytes(members)}))["0"]
    assert report.status == "ok" and set(codes(report)) == {"text_encoding"}


def test_the_command_names_outputs_as_tokenize_does_and_lists_the_loss(cli, tmp_path):
    write_all(tmp_path / "in/train", {"0": DAMAGE["hole"][0], "1": DAMAGE["restart in audio"][0]})
    (tmp_path / "in/0.tar.gz").write_bytes(DAMAGE["gzip checksum"][0])
    result = cli("repair", tmp_path / "in", "-o", tmp_path / "out", "--json")
    assert result.status == 0
    assert [(each["shard"], each["key"]) for each in result.json["lost"]] == [
        ("train/0", "s03"),
        ("train/0", "s04"),
    ]
    assert "lost from train/0: s03" in result.err
    assert (tmp_path / "out/0.tar").read_bytes()[257:262] == b"ustar"
    assert read_tar(tmp_path / "out/0.tar") == read_tar(tmp_path / "out/train/1.tar") == MEMBERS


@pytest.mark.parametrize("out", ["in", "link"])
def test_it_refuses_to_write_over_its_input(cli, tmp_path, out):
    folder = write_all(tmp_path / "in", {"a": TAR[:9000]})
    (tmp_path / "link").symlink_to(folder)
    assert cli("repair", folder, "-o", tmp_path / out).status == 2
    assert [path.read_bytes() for path in folder.iterdir()] == [TAR[:9000]]
