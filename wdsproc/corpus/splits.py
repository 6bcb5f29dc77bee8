"""What a split is. A job decides each shard's split here, once, and stores it.

A name is held out if any of its words, less trailing digits, says so: `train_dev`, `eval92`, `speech-test`.
A word that is negated does not count, as in `tr_no_dev`.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from wdsproc.core.errors import UsageError

TRAIN = "train"
SPLIT_WORDS = (TRAIN, "valid", "validation", "val", "dev", "test", "eval")
_TRAINING = re.compile(r"(train|training|tr)(set|data)?\d*")
_HELD_OUT = re.compile(
    r"(valid|validation|val|dev|devel|development|test|testing|tst|eval|evaluation|heldout|holdout)"
    r"(set|data|test)?\d*"
    r"|rt0\d"  # NIST's Rich Transcription sets, as Kaldi's recipes name them
)
_FOLDER_NAME = re.compile(r"[^\W_][\w.-]*")
_NEGATIONS = ("no", "non", "not", "without", "wo")
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+")  # also the parts of `trainDev`
# With any counter before it. The 100 of `train.clean.100` is none.
_FILE_ENDING = re.compile(r"(\.(0\d*|\d\d?))?\.[A-Za-z]\w*(\.(gz|bz2|xz))?$")
_COUNTER = re.compile(r"[-_]\d+-of-\d+.*|[-_]\d{4,}$")
_KIND_OF_FILE = re.compile(
    r"(?i)[-_.](manifests?|cuts|(file)?list|recordings|supervisions|metadata)(?![a-z])"
)


def _split_words(name: str) -> list[re.Match[str]]:
    """Find the words of a name that say which split it is."""
    found = []
    previous = ""
    for match in _WORD.finditer(name):
        word = match[0].lower()
        is_held_out_word = _HELD_OUT.fullmatch(word) and previous not in _NEGATIONS
        # `tr` is also a language, so it counts only as the start of a longer name.
        is_training_word = _TRAINING.fullmatch(word) and (word != "tr" or name[:3].lower() == "tr_")
        if is_held_out_word or is_training_word:
            found.append(match)
        previous = word
    return found


@lru_cache(4096)
def is_held_out(name: str) -> bool:
    return any(_HELD_OUT.fullmatch(word[0].lower()) for word in _split_words(name))


@lru_cache(4096)
def is_train(split: str) -> bool:
    """Tell whether a split is training data. One that `--split` gave any other name is not."""
    return bool(_split_words(split)) and not is_held_out(split)


def split_in(path: str, declared: Collection[str] = ()) -> str | None:
    """Return the split that a file lies in. Folders in `declared` are splits whatever their names.

    Among nested splits one that is held out wins, and then the innermost.
    """
    parts = path.split("/")[:-1]
    held_out = [part for part in parts if is_held_out(part)]
    training = [part for part in parts if is_train(part)]
    others = [
        part for n, part in enumerate(parts, 1) if part not in training and "/".join(parts[:n]) in declared
    ]
    found = held_out or others or training
    if not found:
        return None
    return found[-1].lower() if found[-1].lower() in SPLIT_WORDS else found[-1]


def stated_split(cell: object) -> str | None:
    """Return the split that a cell of a `split` column names, if it names one that can be a folder."""
    is_name = isinstance(cell, str) and _FOLDER_NAME.fullmatch(cell.strip())
    return split_in(f"{str(cell).strip()}/") if is_name else None


def split_in_stem(stem: str) -> str | None:
    """Return the split that a file's name says: `dev-other` for `cuts_dev-other`, `train` for `train_1`."""
    stem = _KIND_OF_FILE.sub("", _COUNTER.sub("", stem))
    words = _split_words(stem)
    if not words:
        return None
    name = re.sub(r"^([A-Za-z]+)[-_]\d+$", r"\1", stem[words[0].start() :])
    return split_in(f"{name}/")


def split_of_file(path: str) -> str | None:
    """Return the split of a table or an archive, by its own name and its folders."""
    folder, name = posixpath.split(path)
    return split_in(f"{folder}/{split_in_stem(_FILE_ENDING.sub('', name)) or ''}/")


def split_of_shard(name: str, root: str | None, declared: Collection[str] = ()) -> str | None:
    """Return the split that a shard's name says, or else the folder that it was named from."""
    stem = posixpath.basename(name)
    in_folders = split_in(name, declared)
    if in_folders and not is_train(in_folders):
        return in_folders
    own = split_in_stem(re.sub(r"[-_.]\d+$", "", stem))
    if own and is_held_out(own):
        return own
    top = posixpath.basename((root or "").rstrip("/")).partition("@")[0]
    is_named_train = in_folders or own
    outer = split_in(f"{top}/")
    if outer and not is_train(outer) and not is_named_train:
        return outer
    return in_folders


def is_asked_for(wanted: str | None, split: str, path: str = "") -> bool:
    """`train` asks for all that is not held out. Any other name asks for that split, or that folder."""
    if wanted is None:
        return True
    if is_train(wanted) and not is_train(split):
        return False
    return wanted.lower() in (TRAIN, split.lower()) or wanted in path.split("/")[:-1]


def is_renamed(wanted: str | None, splits: Sequence[str]) -> bool:
    """Tell whether `--split` names the whole source, rather than choosing one of its `splits`.

    An empty name among those stands for what lies in no split.
    """
    named = [name for name in splits if name]
    is_one_of_them = any(is_asked_for(wanted, name or TRAIN) for name in splits)
    return wanted is not None and len(named) < 2 and (len(splits) == 1 or not is_one_of_them)


def require_split_name(name: str | None) -> None:
    if name is not None and not _FOLDER_NAME.fullmatch(name):
        raise UsageError(f"--split {name!r} cannot name a folder: use letters, digits, - and _")


def no_such_split(source: str, wanted: str | None, splits: Iterable[str]) -> UsageError:
    return UsageError(f"{source} has no split {wanted}, only {', '.join(filter(None, splits))}")
