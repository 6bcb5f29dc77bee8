"""Launches without torchrun's agent: srun, job arrays, one command on several GPUs, and the ready scripts."""

# ruff: noqa: F811 - fixtures are imported by name

import os
import signal
from argparse import Namespace
from unittest.mock import Mock

import psutil
import pytest

from devkit.forked import LOOPBACK, wait_until, wdsproc
from tests.support.cluster import SHARDS, site, statuses, wait_until_gone  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.cli.launch import count_ranks_to_launch, launch
from wdsproc.core.errors import WdsprocError
from wdsproc.folder.output import OutputFolder
from wdsproc.storage.sources import Transfer


def test_srun_tasks_each_do_their_share(site):
    jobs = [site.start(env={"SLURM_PROCID": task, "SLURM_STEP_NUM_TASKS": 3}) for task in range(3)]
    assert statuses(jobs) == [0, 0, 0]
    assert [job.json["shards"]["done"] for job in jobs] == [3, 3, 2]
    assert [each["rank"] for each in site.receipts().values()] == [n % 3 for n in range(SHARDS)]
    site.assert_finished()


def test_a_command_in_the_shell_of_srun_pty_does_every_shard(site):
    job = site.start(env={"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 40115})
    assert job.wait() == 0
    site.assert_finished()


def test_a_job_array_with_more_tasks_than_shards(site):
    for path in site.shards[3:]:
        path.unlink()
    for task in (4, 2, 0, 3, 1):
        assert site.start(site.words("--rank", task, "--world-size", 5)).wait() == 0
    site.assert_finished()


def test_a_task_that_ends_early_does_not_leave_its_older_card_behind(site, monkeypatch):
    def task(rank):
        assert site.start(site.words("--rank", rank, "--world-size", 3)).wait() == 0

    def update_late(files, listing):
        if waiting:  # the last task ends between our look at the folder and our write
            task(waiting.pop())
        return update(files, listing)

    task(0)
    (site.out / "sizes.json").unlink()
    folder, waiting = OutputFolder(site.out, Transfer()), [1, 2]
    update = folder.store.update
    monkeypatch.setattr(folder.store, "update", update_late)
    folder.update_overviews([path.stem for path in site.shards])
    site.assert_finished()


@pytest.mark.parametrize(
    ("flags", "variables", "ranks"),
    [
        ({}, {}, 4),
        ({"device": "cuda"}, {}, 4),
        ({}, {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, 4),
        ({"device": "cuda:1"}, {}, 1),
        ({"dry_run": True}, {}, 1),
        ({"rank": 0, "world_size": 2}, {}, 1),
        ({}, {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}, 1),
    ],
)
def test_when_one_command_uses_every_gpu(monkeypatch, flags, variables, ranks):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr("os.environ", variables)
    unset = dict.fromkeys(("rank", "world_size", "name", "dry_run", "device"))
    assert count_ranks_to_launch(Namespace(**unset | flags)) == ranks


def on_two_gpus(words):
    """Only the command counts GPUs so. The ranks that it starts are new processes, and find the CPU."""
    import torch

    torch.cuda.device_count = lambda: 2
    wdsproc(words)


def on_two_gpus_with_torch_2_7(words):
    """Its store refuses a socket unless told to use the older server, which later versions still have."""
    import torch

    def store(*arguments, **options):
        if "master_listen_fd" in options and options.get("use_libuv", True):
            raise NotImplementedError("The libuv TCPStore backend does not support a listen fd")
        return real(*arguments, **options)

    real, torch.distributed.TCPStore = torch.distributed.TCPStore, store
    torch.__version__ = type(torch.__version__)("2.7.1+cu126")
    on_two_gpus(words)


@pytest.mark.parametrize("main", [on_two_gpus, on_two_gpus_with_torch_2_7])
def test_one_command_starts_a_rank_for_each_gpu_and_keeps_the_true_status(site, main):
    site.shards[6].write_bytes(site.shards[6].read_bytes()[:20000])
    site.hold(0, after=1), site.hold(1, after=1)
    job = site.start(main=main)
    site.held(0), site.held(1)
    sockets = [each for process in job.family() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {LOOPBACK}
    site.release(0), site.release(1)
    assert job.wait() == 3
    assert [rank["rank"] for rank in job.json["ranks"]] == [0, 1]
    assert "alone" not in job.err
    site.assert_finished()


def test_one_command_ends_with_one_line_when_a_rank_dies(site):
    site.hold(0, after=1), site.hold(1, after=1)
    job = site.start(main=on_two_gpus)
    site.held(0)
    victim, family = site.held(1), job.family()
    os.kill(victim.pid, signal.SIGKILL)
    assert job.wait() == 1
    assert "rank 1 was killed by SIGKILL" in job.json["error"] and "Traceback" not in job.err
    wait_until_gone(family)


def test_a_launch_whose_store_does_not_open_says_why(monkeypatch):
    monkeypatch.setattr("socket.create_server", Mock(side_effect=OSError("Cannot assign requested address")))
    with pytest.raises(WdsprocError, match="cannot open a store .*Cannot assign requested address"):
        launch([], 2)


def test_the_sbatch_script_as_an_array_whose_ids_start_at_1(site):
    for task in (1, 2):
        array = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_MIN": 1, "SLURM_ARRAY_TASK_COUNT": 2}
        (program, *words), _ = site.command_of("slurm.sbatch", **array)
        assert program == "wdsproc" and site.start(words).wait() == 0
    site.assert_finished()


def test_the_sbatch_script_gives_torchrun_flags_that_it_takes(site):
    from torch.distributed.run import parse_args

    words, _ = site.command_of(
        "slurm.sbatch", SLURMD_NODENAME="n7", SLURM_JOB_ID=51234, SLURM_JOB_NUM_NODES=3
    )
    flags = parse_args(words[words.index("torchrun") + 1 :])
    assert (words[0], flags.nnodes, flags.rdzv_endpoint) == ("srun", "3", "n7:21234")
    assert [word for word in flags.training_script_args if word != "--"] == list(map(str, site.words()))


def fetch_weights(words):
    from huggingface_hub import constants

    from wdsproc.codecs.settings import CodecSettings
    from wdsproc.codecs.weights import WeightFiles

    assert words[0] == constants.ENDPOINT, "the Hub's client was imported before its address was set"
    print(len(WeightFiles(CodecSettings(weights="some/model")).get("model.safetensors").read_bytes()))


def test_the_ranks_of_a_node_download_weights_once(site, web):
    def answer(request):
        if request.command == "GET":  # not before every rank has found the file missing from the cache
            wait_until(lambda: sum(each.command == "HEAD" for each in asked()) >= 3, "every rank to ask")
        request.reply(bytes(5000), ETag='"abc"', X_Repo_Commit="1" * 40)

    def asked():
        return [request for request in web.requests if request.path.endswith("model.safetensors")]

    web.answer = answer
    env = {"HF_ENDPOINT": web.url, "HF_HOME": site.folder / "hub", "HF_HUB_OFFLINE": 0}
    env |= {"HF_HUB_CACHE": site.folder / "hub" / "hub", "HF_HUB_DISABLE_TELEMETRY": 1}
    jobs = [site.start([web.url], env, main=fetch_weights) for _ in range(3)]
    assert statuses(jobs) == [0, 0, 0] and [job.out for job in jobs] == ["5000\n"] * 3
    assert [request.command for request in asked()].count("GET") == 1
