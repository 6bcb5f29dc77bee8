import hashlib
import io
import tarfile

import numpy as np
import pytest

from devkit.scanning import scanned
from wdsproc.tar.writer import ShardWriter, make_array_chunks, make_member_chunks, npy_bytes

SAMPLES = [
    {"b.y": b"1" * 512, "b.x": b""},
    {"音" * 90 + ".x": b"2" * 513},
    {"c.x": b"3" * 99_999, "c.y": b"4"},
]


def written(finish=True):
    writer = ShardWriter(buffer := io.BytesIO())
    places = [writer.add(sample) for sample in SAMPLES]
    digest = writer.finish() if finish else None
    return buffer.getvalue(), places, digest


def test_each_samples_range_is_a_tar_of_its_members_in_order():
    data, places, digest = written()
    assert digest == hashlib.sha256(data).hexdigest()
    for (offset, size), sample in zip(places, SAMPLES, strict=True):
        with tarfile.open(fileobj=io.BytesIO(data[offset : offset + size] + bytes(1024))) as tar:
            assert [(m.name, tar.extractfile(m).read(), m.mtime) for m in tar] == [
                (*member, 0) for member in sample.items()
            ]


def test_only_a_finished_tar_has_an_end_marker():
    assert scanned(written()[0])[1] == []
    assert [problem.code for problem in scanned(written(finish=False)[0])[1]] == ["no_end_marker"]


@pytest.mark.parametrize("name", ["a.x", "d/~ b.X", "n" * 100, "n" * 101, "é.x"])
def test_headers_are_tarfiles(name):
    ShardWriter(buffer := io.BytesIO()).add({name: b"1" * 777})
    info = tarfile.TarInfo(name)
    info.size, info.mode = 777, 0o444
    assert buffer.getvalue()[:-1024] == info.tobuf(tarfile.PAX_FORMAT, "utf-8")


@pytest.mark.parametrize(
    "values",
    [
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.zeros((0, 77), np.int32),
        np.array(1.5),
        np.array(["a"]),
        np.arange(60_000, dtype=np.float16).reshape(3, -1),
        np.arange(60_003, dtype=np.float32).reshape(3, -1).T,
    ],
)
def test_arrays_are_saved_as_numpy_saves_them_in_c_order(values):
    np.save(buffer := io.BytesIO(), values.copy())
    assert npy_bytes(values) == buffer.getvalue()
    assert b"".join(make_array_chunks("a.npy", values)) == b"".join(
        make_member_chunks("a.npy", buffer.getvalue())
    )
