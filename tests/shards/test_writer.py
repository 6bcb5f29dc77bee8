import hashlib
import io
import tarfile

import numpy as np

from tests.support.scanning import scanned
from tests.support.shards import array
from wdsproc.shards.writer import ShardWriter, npy_bytes

SAMPLES = [{"b.y": b"1" * 512, "b.x": b""}, {"音" * 90 + ".x": b"2" * 513}]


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


def test_a_transposed_array_is_stored_in_c_order():
    values = np.arange(6, dtype=np.int16).reshape(2, 3).T
    assert npy_bytes(values) == npy_bytes(values.copy())
    assert array(npy_bytes(values)).flags.c_contiguous
