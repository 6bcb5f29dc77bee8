"""`--push` uploads a finished export to a dataset on the Hugging Face Hub."""

import contextlib
import glob
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from wdsproc.core.errors import TransferError, UsageError, first_line, require
from wdsproc.folder.records import dump_record
from wdsproc.sequences.template import TEMPLATE_FILE, TOKENIZER_FOLDER

DEFAULT_SUBSET = "default"


def check_repository(repository: str, private: bool) -> str:
    """Check that a push could succeed, and return the repository's name with its owner.

    This is done before the export, which may take hours.
    """
    require("datasets", "datasets", "--push")
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError as error:
        raise UsageError(f"--push takes OWNER/NAME or NAME: {first_line(error)}") from error
    with _hub_errors(f"--push cannot ask the Hub about {repository}"):
        if "/" not in repository:
            owner = HfApi().whoami()["name"]
            repository = f"{owner}/{repository}"
        if private and HfApi().repo_exists(repository, repo_type="dataset"):
            _require_private(repository)
    return repository


def push_to_hub(folder: Path, repository: str, subset: str, private: bool, with_template: bool) -> None:
    """Upload the parquet export in `folder` as one subset of a dataset.

    `datasets` keeps the repository's other subsets, and its card. The export's own card, template and
    tokenizer go beside the subset's files.
    """
    import datasets
    from huggingface_hub import HfApi

    _, front_matter, card_text = (folder / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    data_files = _list_data_files(folder, front_matter)
    extra_files = {"README.md": card_text.lstrip().encode()}
    if with_template:
        extra_files[TEMPLATE_FILE] = _without_local_path((folder / TEMPLATE_FILE).read_bytes())
        for path in sorted((folder / TOKENIZER_FOLDER).glob("*.*")):
            extra_files[path.relative_to(folder).as_posix()] = path.read_bytes()
    subset_folder = "data" if subset == DEFAULT_SUBSET else subset

    # The cache grows as large as the export, so it lies on the same disk.
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as cache:
        dataset = datasets.load_dataset("parquet", data_files=data_files, cache_dir=cache)
        with _hub_errors(f"the export is in {folder}, but the upload to {repository} failed"):
            if private:  # Only a new repository heeds the flag, and one may have been made since the check.
                HfApi().create_repo(repository, repo_type="dataset", private=True, exist_ok=True)
                _require_private(repository)
            dataset.push_to_hub(repository, config_name=subset, private=private or None)
            for name, data in extra_files.items():
                HfApi().upload_file(
                    path_or_fileobj=data,
                    path_in_repo=f"{subset_folder}/{name}",
                    repo_id=repository,
                    repo_type="dataset",
                )


def _without_local_path(template_file: bytes) -> bytes:
    """Take the weights' path out of `template.json`, as it tells others of the user's disk and helps none."""
    template = json.loads(template_file)
    if os.path.isabs(template.get("weights") or ""):
        template["weights"] = None
    return dump_record(template)


def _list_data_files(folder: Path, front_matter: str) -> dict[str, list[str]]:
    """Return each split's parquet files as the card's YAML lists them, with no file in two splits."""
    paths_by_split = {}
    for entry in yaml.safe_load(front_matter)["configs"][0]["data_files"]:
        paths_by_split[entry["split"]] = [glob.escape(str(folder / path)) for path in entry["path"]]

    # In the card, `train` also names the files of `train_clean` and the like.
    if "train" in paths_by_split:
        in_other_splits = set()
        for split, paths in paths_by_split.items():
            if split != "train":
                in_other_splits.update(paths)
        paths_by_split["train"] = [path for path in paths_by_split["train"] if path not in in_other_splits]
    return {split: paths for split, paths in paths_by_split.items() if paths}


def _require_private(repository: str) -> None:
    from huggingface_hub import HfApi

    if not HfApi().repo_info(repository, repo_type="dataset").private:
        raise UsageError(
            f"{repository} is public, so nothing was pushed: make it private, choose another name, "
            "or leave out --private"
        )


@contextlib.contextmanager
def _hub_errors(failure: str) -> Iterator[None]:
    """Turn whatever the Hub's client raises into a TransferError whose message begins with `failure`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The Hub's client has errors of its own for every fault.
        advice = "Check `hf auth login`, and run the command again"
        raise TransferError(f"{failure}: {first_line(error)}. {advice}") from error
