"""The rules that tell a split from a name. A job decides each shard's split here, once, and stores it.

A name is held out if any of its words says so, ignoring digits at the word's end: `train_dev`, `eval92` and
`speech-test` are all held out. A word that is negated does not count, as in `tr_no_dev`.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from wdsproc.core.errors import UsageError

TRAIN = "train"
SPLIT_WORDS = (TRAIN, "valid", "validation", "val", "dev", "test", "eval")
_TRAINING_WORD = re.compile(r"(train|training|tr)(set|data)?\d*")
_HELD_OUT_WORD = re.compile(
    r"(valid|validation|val|dev|devel|development|test|testing|tst|eval|evaluation|heldout|holdout)"
    r"(set|data|test)?\d*"
    r"|rt0\d"  # Kaldi's recipes give NIST's Rich Transcription sets such names.
)
_VALIDATION_WORD = re.compile(r"(valid|validation|val|dev|devel|development)(set|data)?\d*")
_FOLDER_NAME = re.compile(r"[^\W_][\w.-]*")
_NEGATIONS = ("no", "non", "not", "without", "wo")
# This finds the words of a name, including the two parts of `trainDev`.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*|\d+")
# This is a file's extension, with any counter before it. The 100 of `train.clean.100` is not a counter.
_FILE_ENDING = re.compile(r"(\.(0\d*|\d\d?))?\.[A-Za-z]\w*(\.(gz|bz2|xz))?$")
_FILE_COUNTER = re.compile(r"[-_]\d+-of-\d+.*|[-_]\d{4,}$")
_KIND_OF_FILE = re.compile(
    r"(?i)[-_.](manifests?|cuts|(file)?list|recordings|supervisions|metadata)(?![a-z])"
)
_WATCHED_PREFIX = "?"  # No folder of a split begins with this character.


def _find_split_words(name: str) -> list[re.Match[str]]:
    """Find the words of a name that say which split it is."""
    split_words = []
    previous_word = ""
    for match in _WORD.finditer(name):
        word = match[0].lower()
        is_held_out_word = _HELD_OUT_WORD.fullmatch(word) and previous_word not in _NEGATIONS
        # `tr` is also a language, so it counts only as the start of a longer name.
        is_training_word = _TRAINING_WORD.fullmatch(word) and (word != "tr" or name[:3].lower() == "tr_")
        if is_held_out_word or is_training_word:
            split_words.append(match)
        previous_word = word
    return split_words


@lru_cache(4096)
def is_held_out(name: str) -> bool:
    """Tell whether any word of a name says that it is validation or test data."""
    return any(_HELD_OUT_WORD.fullmatch(match[0].lower()) for match in _find_split_words(name))


def is_validation(split: str) -> bool:
    """Tell whether a held-out split is for validation, as `dev-clean` is, and not for a final test."""
    words = [match[0].lower() for match in _find_split_words(split)]
    held_out_words = [word for word in words if _HELD_OUT_WORD.fullmatch(word)]
    return bool(held_out_words) and all(map(_VALIDATION_WORD.fullmatch, held_out_words))


@lru_cache(4096)
def is_train(split: str) -> bool:
    """Tell whether a split is training data. A name with no split word, as `--split` may give, is not."""
    return bool(_find_split_words(split)) and not is_held_out(split)


def split_of_folders(path: str, declared: Collection[str] = ()) -> str | None:
    """Return the split that the folders in a file's path state. To ask about a folder, end it with a slash.

    The folders in `declared` are splits whatever their names. Among nested splits a held-out one wins, then
    a declared one, and among equals the innermost.
    """
    folders = path.split("/")[:-1]
    held_out = [folder for folder in folders if is_held_out(folder)]
    training = [folder for folder in folders if is_train(folder)]
    declared_folders = []
    for depth, folder in enumerate(folders, 1):
        if folder not in training and "/".join(folders[:depth]) in declared:
            declared_folders.append(folder)
    candidates = held_out or declared_folders or training
    if not candidates:
        return None
    innermost = candidates[-1]
    if innermost.lower() in SPLIT_WORDS:
        return innermost.lower()
    return innermost


def split_of_cell(cell: object) -> str | None:
    """Return the split that a cell of a `split` column names, if that name can be a folder's."""
    if isinstance(cell, str) and _FOLDER_NAME.fullmatch(cell.strip()):
        return split_of_folders(f"{cell.strip()}/")
    return None


def _split_of_stem(stem: str) -> str | None:
    """Return the split that a file's stem states: `dev-other` for `cuts_dev-other`, `train` for `train_1`."""
    stem = _FILE_COUNTER.sub("", stem)
    stem = _KIND_OF_FILE.sub("", stem)
    split_words = _find_split_words(stem)
    if not split_words:
        return None
    name = stem[split_words[0].start() :]
    name = re.sub(r"^([A-Za-z]+)[-_]\d+$", r"\1", name)
    return split_of_folders(f"{name}/")


def split_of_file(path: str) -> str | None:
    """Return the split of a table or an archive, whose own name counts as one more folder."""
    folder, name = posixpath.split(path)
    own_split = _split_of_stem(_FILE_ENDING.sub("", name))
    return split_of_folders(f"{folder}/{own_split or ''}/")


def split_of_shard(name: str, root: str | None, declared: Collection[str] = ()) -> str | None:
    """Return the split of an input shard, whose `name` is its path below `root` without the extension.

    The shard's folders count first, then its own stem, and last the name of `root`. The last two can only
    make a shard held out.
    """
    folder_split = split_of_folders(name, declared)
    if folder_split and not is_train(folder_split):
        return folder_split
    stem_without_number = re.sub(r"[-_.]\d+$", "", posixpath.basename(name))
    stem_split = _split_of_stem(stem_without_number)
    if stem_split and is_held_out(stem_split):
        return stem_split
    if folder_split or stem_split:
        return folder_split  # The shard is named as training data, which the root cannot overrule.
    root_name = posixpath.basename((root or "").rstrip("/"))
    root_name = root_name.partition("@")[0]  # On the Hub, a revision may follow the name.
    root_split = split_of_folders(f"{root_name}/")
    if root_split and not is_train(root_split):
        return root_split
    return None


def is_asked_for(wanted: str | None, split: str, path: str = "") -> bool:
    """Tell whether asking for the split `wanted` selects a file of this `split` at this `path`.

    None selects everything, and `train` all training data. Any other name selects that split, or the files
    in a folder of that name. A training name never selects data that is held out.
    """
    if wanted is None:
        return True
    if is_train(wanted) and not is_train(split):
        return False
    return wanted.lower() in (TRAIN, split.lower()) or wanted in path.split("/")[:-1]


def names_whole_source(wanted: str | None, splits: Sequence[str]) -> bool:
    """Tell whether `--split` gives the whole source a name, rather than choosing one of its `splits`.

    An empty string among the `splits` stands for the files that lie in no split.
    """
    if wanted is None:
        return False
    named_splits = [split for split in splits if split]
    if len(named_splits) > 1:
        return False
    if len(splits) == 1:
        return True
    return not any(is_asked_for(wanted, split or TRAIN) for split in splits)


def mark_watched(split: str) -> str:
    """Return the `Utterance.split` for a held-out split that is watched.

    A watched split is not written. It is listed only so that its sound can be kept out of training data.
    """
    return _WATCHED_PREFIX + split


def is_watched(split: str) -> bool:
    return split.startswith(_WATCHED_PREFIX)


def plain_split_name(split: str) -> str:
    """Return an `Utterance.split` as a plain name: without the mark of a watched split, and never empty."""
    return split.removeprefix(_WATCHED_PREFIX) or TRAIN


def require_split_name(name: str | None) -> None:
    if name is not None and not _FOLDER_NAME.fullmatch(name):
        raise UsageError(f"--split {name!r} cannot name a folder: use letters, digits, - and _")


def no_such_split_error(source: str, wanted: str | None, splits: Iterable[str]) -> UsageError:
    """Make the error for a `--split` that is none of the source's `splits`."""
    names = ", ".join(split for split in splits if split)
    return UsageError(f"{source} has no split {wanted}, only {names}")
