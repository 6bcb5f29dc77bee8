"""What a split is."""

import re
from collections.abc import Collection

TRAIN = "train"
SPLIT_WORDS = (TRAIN, "valid", "validation", "val", "dev", "test", "eval")


def _first_word(name: str) -> str:
    return re.split(r"[-_.]", name, maxsplit=1)[0].lower()


def is_train(split: str) -> bool:
    return _first_word(split) == TRAIN


def split_in(path: str, declared: Collection[str] = ()) -> str | None:
    """The split that a file lies in. Folders in `declared` are splits whatever their names.

    Among nested splits one that is held out wins, and then the innermost.
    """
    parts = path.split("/")[:-1]
    named = [part for part in parts if _first_word(part) in SPLIT_WORDS]
    others = [
        part for n, part in enumerate(parts, 1) if part not in named and "/".join(parts[:n]) in declared
    ]
    found = [part for part in named if not is_train(part)] or others or named
    return None if not found else found[-1].lower() if found[-1].lower() in SPLIT_WORDS else found[-1]


def split_of_table(stem: str) -> str | None:
    """Of a file named like `test.clean-00000-of-00002` or `train_1`."""
    name = re.sub(r"[-_]\d+-of-\d+.*|[-_]\d{4,}$", "", stem)
    return split_in(re.sub(r"^([A-Za-z]+)[-_]\d+$", r"\1", name) + "/")


def split_of_manifest(path: str) -> str | None:
    """Of a file named like `cuts_dev-other.jsonl.gz` or `train_manifest.json`, or else of its folder."""
    stem = re.sub(r"(?i)(\.\d+)?\.\w+(\.gz)?$", "", path.rpartition("/")[2])
    stem = re.sub(r"(?i)[-_.](manifests?|cuts)(?![a-z])", "", stem)
    found = re.search(rf"(?i)(?:^|[-_.])((?:{'|'.join(SPLIT_WORDS)})(?:[-_.].*)?)$", stem)
    return split_in(f"{path.rpartition('/')[0]}/{split_of_table(found[1]) if found else ''}/")


def is_asked_for(wanted: str | None, split: str, path: str = "") -> bool:
    """`train` asks for all that is not held out. Any other name asks for that split, or that folder."""
    if wanted is None:
        return True
    if is_train(wanted) and not is_train(split):
        return False
    return wanted.lower() in (TRAIN, split.lower()) or wanted in path.split("/")[:-1]
