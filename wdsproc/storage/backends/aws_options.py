"""Which options of `--aws-input` and `--aws-output` go to which call of the aws CLI.

The user gives the options as `aws s3 cp` takes them. But a download refuses the options of an upload, and
`aws s3api` knows only some of them, partly under other names.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wdsproc.core.errors import TransferError, UsageError

_EVERY_CALL = {
    "--profile", "--region", "--endpoint-url", "--ca-bundle", "--no-sign-request", "--no-verify-ssl",
    "--cli-connect-timeout", "--cli-read-timeout", "--cli-binary-format", "--request-payer",
}  # fmt: skip
# These two tables map an option of `aws s3 cp` to its name in `aws s3api`.
_CUSTOMER_KEY = {"--sse-c": "--sse-customer-algorithm", "--sse-c-key": "--sse-customer-key"}
_STORAGE = {
    "--acl": "--acl",
    "--sse": "--server-side-encryption",
    "--sse-kms-key-id": "--ssekms-key-id",
    "--storage-class": "--storage-class",
    "--checksum-algorithm": "--checksum-algorithm",
}
_API_NAMES_BY_OPERATION = {"head-object": _CUSTOMER_KEY, "put-object": _CUSTOMER_KEY | _STORAGE}
_UPLOADS_ONLY = {
    *_STORAGE,
    "--grants", "--metadata", "--metadata-directive", "--copy-props", "--expected-size", "--expires",
    "--content-type", "--content-encoding", "--content-language", "--content-disposition",
    "--cache-control", "--website-redirect", "--no-guess-mime-type",
}  # fmt: skip
_DOWNLOADS_ONLY = {"--checksum-mode", "--force-glacier-transfer", "--ignore-glacier-warnings"}
# These options would hide the words that tell one failure from another, or would ask a question.
_NEVER_PASSED = {"--quiet", "--debug", "--cli-error-format", "--cli-auto-prompt", "--no-cli-pager"}
_SKIPS_FILES = {"--dryrun", "--no-overwrite", "--exclude", "--include"}
# `aws s3` lets these values be left out, but `aws s3api` does not.
_IMPLIED_VALUES = {"--request-payer": "requester", "--sse": "AES256", "--sse-c": "AES256"}


class _Option(NamedTuple):
    """One option of the command line, such as `--acl`, with the values that follow it."""

    name: str
    values: list[str]

    def to_words(self, name: str) -> list[str]:
        """Return the option as arguments, under this name."""
        values = self.values
        if not values and self.name in _IMPLIED_VALUES:
            values = [_IMPLIED_VALUES[self.name]]
        if len(values) == 1:
            return [f"{name}={values[0]}"]  # A value that stood alone could not begin with a dash.
        return [name, *values]


def for_download(words: Sequence[str]) -> list[str]:
    """Return the options for a download. An option that is unknown here is passed on for the CLI to judge."""
    return _to_words(option for option in _parse_options(words) if option.name not in _UPLOADS_ONLY)


def for_upload(words: Sequence[str], sha256: str | None = None) -> list[str]:
    """Return the options for an upload, with `sha256` in the object's metadata if it is given."""
    options = [option for option in _parse_options(words) if option.name not in _DOWNLOADS_ONLY]
    user_metadata = ""
    for option in options:
        if option.name in _SKIPS_FILES:
            raise UsageError(
                f"--aws-output cannot have {option.name}: files would be left out without an error"
            )
        if option.name == "--metadata":
            user_metadata = "".join(option.values).strip()
    if sha256:
        # The CLI takes only the last `--metadata`, so this one must repeat the user's.
        options.append(_Option("--metadata", [_add_hash(user_metadata, sha256)]))
    return _to_words(options)


def for_api(words: Sequence[str], operation: str = "") -> list[str]:
    """Return the options for an operation of `aws s3api`, or without one, the options that every call takes.

    Raise TransferError if a `put-object` would store the object otherwise than `aws s3 cp` does.
    """
    api_names = {name: name for name in _EVERY_CALL}
    api_names |= _API_NAMES_BY_OPERATION.get(operation, {})
    api_words = []
    for option in _parse_options(words):
        if option.name in api_names:
            api_words += option.to_words(api_names[option.name])
        elif operation == "put-object" and option.name not in _DOWNLOADS_ONLY:
            raise TransferError(f"aws s3api has no {option.name}", permanent=True)
    return api_words


def _parse_options(words: Sequence[str]) -> list[_Option]:
    """Group the words into options, and drop the options that no call gets."""
    options: list[_Option] = []
    for word in words:
        if word.startswith("--") or not options:
            name, equals_sign, value = word.partition("=")
            values = [value] if equals_sign else []
            options.append(_Option(name, values))
        else:
            options[-1].values.append(word)
    return [option for option in options if option.name not in _NEVER_PASSED]


def _to_words(options: Iterable[_Option]) -> list[str]:
    words = []
    for option in options:
        words += option.to_words(option.name)
    return words


def _add_hash(metadata: str, sha256: str) -> str:
    """Add the hash to a value of `--metadata`, which is JSON or `name=value,...`.

    The value can also name a file, and is then left as it is.
    """
    try:
        return json.dumps(json.loads(metadata or "{}") | {"sha256": sha256})
    except (ValueError, TypeError):
        if metadata.startswith("file://"):
            return metadata
        return f"{metadata},sha256={sha256}"
