import pytest

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import Rank, find_rank, local_rank

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
STEP = {"SLURM_PROCID": "3", "SLURM_NTASKS": "9", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "2"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr("os.environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "flags", "rank", "local"),
    [
        ({}, (), Rank(0, 1, "none"), 0),
        (TORCHRUN, (), Rank(5, 8, "torchrun"), 1),
        (BATCH, (), Rank(0, 1, "none"), 0),
        (STEP, (), Rank(3, 4, "srun"), 2),
        (STEP | TORCHRUN, (), Rank(5, 8, "torchrun"), 1),
        ({"RANK": "1", "WORLD_SIZE": "2"}, (), Rank(1, 2, "manual"), 0),
        (STEP, (6, 7), Rank(6, 7, "manual"), 2),
    ],
    ids=["alone", "torchrun", "sbatch without srun", "srun", "srun torchrun", "variables", "job array"],
)
def test_who_this_rank_is(environment, variables, flags, rank, local):
    environment(variables)
    assert (find_rank(*flags), local_rank()) == (rank, local)


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, (1, None), "together"),
        ({}, (4, 4), "subtract the first id"),
        ({}, (-1, 4), "ranks start at 0"),
        (TORCHRUN, (0, 2), "torchrun sets the rank itself"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, (), "RANK='one' is not a number"),
    ],
)
def test_a_rank_that_cannot_be_is_refused(environment, variables, flags, message):
    environment(variables)
    with pytest.raises(UsageError, match=message):
        find_rank(*flags)
