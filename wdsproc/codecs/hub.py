"""A model's repository on the Hugging Face Hub, from which all files come at one revision.

If the Hub's cache holds the weights, their revision is kept and nothing is asked of the Hub, so that a
resumed job keeps its weights. The present revision is taken only if the cached one cannot serve.

The cache is locked, so a node downloads each file once however many ranks it runs.
"""

import filecmp
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.notices import notice

_SHORT_COMMIT = 7


class _RevisionGone(Exception):
    """The Hub no longer has a revision, as its owner has rewritten the repository's history."""


class HubRepository:
    """The files of one repository, for one load of a codec.

    `tensor_names` are the names of the files, in any subfolder, that show a cached revision to hold weights.
    """

    def __init__(self, name: str, codec_name: str, tensor_names: Collection[str]) -> None:
        self._name = name
        self._codec_name = codec_name
        self._tensor_names = {PurePosixPath(name).name for name in tensor_names}
        self._commit: str | None = None  # Once this is chosen, every file comes from it.
        self._given: dict[str, Path] = {}  # These are the files that `find` has returned, by name.

    def find_cached(self, names: Sequence[str]) -> Path | None:
        """Return the first of these files that the cache has. This makes no request."""
        commit = self._commit or self._read_cached_commit()
        if commit is None:
            return None
        for name in names:
            cached = self._look_up(name, commit)
            if isinstance(cached, str):
                return Path(cached)
        return None

    def find(self, names: Sequence[str], *, required: bool) -> Path | None:
        """Return the first of these files that exists, and download it if need be. A cached one wins.

        If the chosen revision has none of them and they are `required`, the present revision is tried.
        """
        if self._commit is None:
            self._commit = self._find_commit_with_weights(names)
        try:
            found = self._find_in_chosen_revision(names)
            if found is not None or not required:
                return found
        except _RevisionGone:
            pass
        return self._find_in_present_revision(names)

    def fetch_beside(self, index: Path, part_names: Sequence[str]) -> Path:
        """Download the parts that lie beside an `index` that `find` has returned, and return the index.

        A part that the Hub lacks is left for the caller to report.
        """
        index_name = next(name for name, path in self._given.items() if path == index)
        for part_name in part_names:
            self.find([str(PurePosixPath(index_name).with_name(part_name))], required=True)
        return self._given[index_name]

    def _find_commit_with_weights(self, names: Sequence[str]) -> str | None:
        """Return the cached revision if a job may have run on it. A config alone may be long out of date."""
        commit = self._read_cached_commit()
        if commit is None:
            return None
        weight_names = self._tensor_names | {
            PurePosixPath(name).name for name in names if not name.endswith((".json", ".yaml"))
        }
        snapshot = self._get_cache_folder() / "snapshots" / commit
        if any(path.name in weight_names and path.is_file() for path in snapshot.rglob("*")):
            return commit
        return None

    def _find_in_chosen_revision(self, names: Sequence[str]) -> Path | None:
        """Look in the chosen revision. If none is chosen yet, the Hub's first answer chooses it."""
        if self._commit is not None:
            cached_names = [name for name in names if isinstance(self._look_up(name, self._commit), str)]
            names = cached_names or names
        for name in names:
            path = self._fetch(name)
            if path is not None:
                self._given[name] = path
                return path
        return None

    def _find_in_present_revision(self, names: Sequence[str]) -> Path | None:
        """Move on to the present revision if it has one of these files, and return that file."""
        # A download would move the cache's `main` even if it found nothing, and other jobs may rely on that.
        name = next((name for name in names if self._exists_at_present(name)), None)
        if name is None:
            return None
        old_commit = self._commit or ""
        self._commit = None
        path = self._fetch(name)
        if path is None:
            return None
        notice(
            f"{self._codec_name} weights: the cached revision {old_commit[:_SHORT_COMMIT]} of {self._name} "
            f"has no {name}, so the present revision is used"
        )
        for given_name, old_path in self._given.items():
            new_path = self._fetch(given_name)
            if new_path is None or not filecmp.cmp(old_path, new_path, shallow=False):
                raise UsageError(
                    f"{self._codec_name} weights: the present revision of {self._name} has another "
                    f"{given_name} than the one that was read. The cache is up to date now, so run the same "
                    "command again"
                )
            self._given[given_name] = new_path
        self._given[name] = path
        return path

    def _fetch(self, name: str) -> Path | None:
        """Return a file of the chosen revision, or None if the revision surely has no such file.

        A request that fails is an error. Moving on to another name then would change the weights.
        """
        from huggingface_hub import errors, hf_hub_download

        if self._commit is not None:
            cached = self._look_up(name, self._commit)
            if isinstance(cached, str):
                return Path(cached)
            if cached is not None:  # The cache remembers that this commit, which cannot change, lacks it.
                return None
        with self._explaining_failure(name):
            try:
                path = Path(hf_hub_download(self._name, name, revision=self._commit))
            except errors.RemoteEntryNotFoundError as error:
                self._commit = self._commit or error.response.headers.get("X-Repo-Commit")
                return None
        snapshot = path.parents[name.count("/")]
        self._commit = snapshot.name
        return path

    def _exists_at_present(self, name: str) -> bool:
        """Ask the Hub whether the present revision has a file. This leaves the cache as it is."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        with self._explaining_failure(name):
            try:
                get_hf_file_metadata(hf_hub_url(self._name, name))
            except errors.RemoteEntryNotFoundError:
                return False
        return True

    def _look_up(self, name: str, commit: str) -> object:
        """Return a cached file's path as a string, a marker if the commit lacks it, or None if unknown."""
        from huggingface_hub import try_to_load_from_cache

        try:
            return try_to_load_from_cache(self._name, name, revision=commit)
        except (OSError, ValueError):  # A download reports an unreadable cache, or a forbidden name.
            return None

    def _get_cache_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self._name.replace('/', '--')}"

    def _read_cached_commit(self) -> str | None:
        """Return the commit that `main` was when any program on this machine last asked."""
        try:
            return (self._get_cache_folder() / "refs" / "main").read_text().strip() or None
        except (OSError, ValueError):
            return None

    @contextmanager
    def _explaining_failure(self, name: str) -> Iterator[None]:
        """Turn the failure of a request for the file `name` into a UsageError that says what to do."""
        from huggingface_hub import errors

        try:
            yield
        except Exception as error:  # The client's errors share no base class across its versions.
            if isinstance(error, errors.RevisionNotFoundError) and self._commit is not None:
                raise _RevisionGone from error
            cause: BaseException = error
            if isinstance(error, errors.LocalEntryNotFoundError):  # The client wraps even a 403 in this.
                cause = error.__cause__ or error
            raise UsageError(
                f"{self._codec_name} weights: {self._name} is not a local folder, and its {name} did not "
                f"download. {_advise(self._name, cause)}. If you have the files, pass their folder with "
                f"--weights {self._codec_name}=PATH"
            ) from error


def _advise(repository: str, error: BaseException) -> str:
    """Say why a request failed and what to do about it, without a final full stop."""
    from huggingface_hub import constants, errors, get_token

    page = f"{constants.ENDPOINT}/{repository}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    status = None
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code

    if constants.HF_HUB_OFFLINE:
        return (
            f"Offline mode is on, and the cache in {constants.HF_HUB_CACHE} lacks the file: run once with "
            "a network, and without HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
        )
    if isinstance(error, errors.GatedRepoError):
        if not get_token():
            return (
                f"The repository is gated, and you have no token: accept its terms at {page}, then {log_in}"
            )
        if status == HTTPStatus.UNAUTHORIZED:
            return (
                f"The repository is gated, and the Hub does not accept your token: accept the terms at "
                f"{page}, then {log_in} with a valid token"
            )
        return (
            f"The repository is gated, and your token has no access: accept the terms at {page} with the "
            "account that `hf auth whoami` shows, wait for approval if that is needed, and let a "
            "fine-grained token read gated repositories"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "The Hub has no such repository, or it is private: check the spelling, and for a private one "
            f"{log_in} with a token that may read it"
        )
    if status == HTTPStatus.UNAUTHORIZED:
        return f"The Hub does not accept your token, which may have expired: {log_in} with a valid token"
    if status == HTTPStatus.FORBIDDEN:
        return (
            f"Access is forbidden (403): see whether {page} has terms to accept, whether your token may read "
            "gated repositories, and whether a proxy or mirror blocks the download"
        )
    if isinstance(error, errors.HFValidationError):
        return f"The Hub allows no such name ({first_line(error)})"
    if status is None and isinstance(error, OSError) and error.filename:
        return f"The cache cannot be written ({first_line(error)}): set HF_HUB_CACHE to a folder with room"
    return (
        f"The request to {constants.ENDPOINT} failed ({first_line(error)}): check the network and try again"
    )
