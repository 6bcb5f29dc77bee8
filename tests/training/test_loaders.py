"""Which loader calls the reader. Those of Accelerate are run on two ranks in `test_rows.py`."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from wdsproc import UsageError
from wdsproc.runtime.loaders import Caller, calling_loader


class Asking(IterableDataset):
    def __iter__(self):
        yield calling_loader()


def test_a_dataset_is_told_of_the_shard_that_accelerate_makes_of_it():
    data_loader = pytest.importorskip("accelerate.data_loader")
    shard = data_loader.IterableDatasetShard(Asking(), batch_size=3, num_processes=2)
    assert next(iter(DataLoader(shard, collate_fn=list))) == [Caller(batch=6, divides=True)]
    assert list(Asking()) == [None]


@pytest.mark.parametrize("name", ["IterableDatasetShard", "DataLoaderDispatcher"])
def test_an_accelerate_that_has_renamed_a_class_is_an_error(name, monkeypatch):
    monkeypatch.delattr(pytest.importorskip("accelerate.data_loader"), name)
    with pytest.raises(UsageError, match=f"this version of Accelerate.*{name}"):
        list(Asking())
