"""`--push`: a finished export to a dataset on the Hugging Face Hub."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from wdsproc.core.errors import TransferError, UsageError, first_line, require
from wdsproc.sequences.template import TEMPLATE_FILE, TOKENIZER_FOLDER


def check_repository(repository: str, private: bool) -> str:
    """Before the export, which may take hours. Returns the name with its owner."""
    require("datasets", "datasets", "--push")
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise UsageError(f"--push takes OWNER/NAME or NAME: {first_line(error)}") from error
    with _hub_errors(f"--push cannot ask the Hub about {repository}"):
        repository = repository if "/" in repository else f"{HfApi().whoami()['name']}/{repository}"
        if private and HfApi().repo_exists(repository, repo_type="dataset"):
            _require_private(repository)
    return repository


def push_to_hub(folder: Path, repository: str, subset: str, private: bool, with_template: bool) -> None:
    """`datasets` keeps the repository's other subsets, and its card. Ours goes beside the subset's files."""
    import datasets
    from huggingface_hub import HfApi

    _, front, card = (folder / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    files = {
        entry["split"]: [glob.escape(str(folder / path)) for path in entry["path"]]
        for entry in yaml.safe_load(front)["configs"][0]["data_files"]
    }
    if "train" in files:  # which names the files of `train_clean` and the like too
        elsewhere = {path for split, paths in files.items() if split != "train" for path in paths}
        files["train"] = [path for path in files["train"] if path not in elsewhere]
    files = {split: paths for split, paths in files.items() if paths}
    beside = {"README.md": card.lstrip().encode()}
    for path in (
        (folder / TEMPLATE_FILE, *sorted((folder / TOKENIZER_FOLDER).glob("*.*"))) if with_template else ()
    ):
        beside[path.relative_to(folder).as_posix()] = path.read_bytes()
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as cache:  # as large as the export
        dataset = datasets.load_dataset("parquet", data_files=files, cache_dir=cache)
        with _hub_errors(f"the export is in {folder}, but the upload to {repository} failed"):
            if private:  # only a new repository heeds the flag, and one may have been made since the check
                HfApi().create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
                _require_private(repository)
            dataset.push_to_hub(repository, config_name=subset, private=private or None)
            for name, data in beside.items():
                HfApi().upload_file(
                    path_or_fileobj=data,
                    path_in_repo=f"{'data' if subset == 'default' else subset}/{name}",
                    repo_id=repository,
                    repo_type="dataset",
                )


def _require_private(repository: str) -> None:
    from huggingface_hub import HfApi

    if not HfApi().repo_info(repository, repo_type="dataset").private:
        raise UsageError(
            f"{repository} is public, so nothing was pushed: make it private, choose another name, "
            "or leave out --private"
        )


@contextlib.contextmanager
def _hub_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the Hub's client has errors of its own for every fault
        advice = "Check `hf auth login`, and run the command again"
        raise TransferError(f"{failure}: {first_line(error)}. {advice}") from error
