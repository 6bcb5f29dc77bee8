import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import HealthCheck, settings

from devkit import seeded
from devkit.models import TINY
from wdsproc import CodecSettings, UsageError
from wdsproc.cli.main import run_command
from wdsproc.codecs.weights import WeightFiles
from wdsproc.sequences.vocabulary import load_tokenizer

ROOT = Path(__file__).parent

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# For the processes that tests start: our own aws and torchrun, and the toy codec.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["PYTHONPATH"] = str(ROOT)
# Test files run side by side, and thread pools that share a core spin on each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
torch.set_num_threads(1)
# Each new set of tiny weights would start the publisher's model in a child. test_first_use.py turns this on.
os.environ["WDSPROC_CHECK_WEIGHTS"] = "no"
# Whatever a test names, these clients look for no credentials and stay on loopback.
os.environ["FSSPEC_GS"] = '{"token": "anon", "project": "p"}'
os.environ["STORAGE_EMULATOR_HOST"], os.environ["GCE_METADATA_HOST"] = "http://127.0.0.1:9", "127.0.0.1:9"
os.environ["AZURE_STORAGE_CONNECTION_STRING"] = (
    "AccountName=a;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:9/a"
)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Downloaded models stay where they are."""
    os.environ["HF_HOME"] = HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def tmp_path(tmp_path):
    """pytest names its folders `test_...`, which would make what lies in them a held-out split."""
    folder = tmp_path / "files"
    folder.mkdir()
    return folder


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, which saves importing torch again."""

    def call(*words):
        capfd.readouterr()
        status = run_command([str(word) for word in words])
        return Result(status, *capfd.readouterr())

    return call


@pytest.fixture
def notices(caplog):
    """What wdsproc has told the user so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.name == "wdsproc"]


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not (folder / "speech").is_dir():
        pytest.skip("the recorded speech and unusual FLAC files in ../shared are absent")
    return folder


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A codec's name to a folder for `--weights`: the real architecture, small, with seeded weights."""
    return cache(lambda name: seeded.make(name, tmp_path_factory.mktemp(name), **TINY[name]))


def _or_skip(check):
    def fetch(repository):
        try:
            check(repository)
        except UsageError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        return repository

    return fetch


@pytest.fixture(scope="session")
def published():
    """A Hub repository's name, once its weights are at hand. Without them, CI fails and others skip."""
    return _or_skip(
        lambda repository: WeightFiles(CodecSettings(weights=repository)).get_config_and_tensor_file()
    )


@pytest.fixture(scope="session")
def published_tokenizer():
    return _or_skip(load_tokenizer)
