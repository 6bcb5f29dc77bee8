"""Which of `--aws-input` and `--aws-output` go to which call. They are given as `aws s3 cp` takes them."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wdsproc.core.errors import TransferError, UsageError

_EVERY_CALL = {
    *("--profile", "--region", "--endpoint-url", "--ca-bundle", "--no-sign-request", "--no-verify-ssl"),
    *("--cli-connect-timeout", "--cli-read-timeout", "--cli-binary-format", "--request-payer"),
}
# With what `aws s3api` calls them.
_CUSTOMER_KEY = {"--sse-c": "--sse-customer-algorithm", "--sse-c-key": "--sse-customer-key"}
_STORAGE = {
    "--acl": "--acl",
    "--sse": "--server-side-encryption",
    "--sse-kms-key-id": "--ssekms-key-id",
    "--storage-class": "--storage-class",
    "--checksum-algorithm": "--checksum-algorithm",
}
_UPLOADS_ONLY = {
    *_STORAGE,
    *("--grants", "--metadata", "--metadata-directive", "--copy-props", "--expected-size", "--expires"),
    *("--content-type", "--content-encoding", "--content-language", "--content-disposition"),
    *("--cache-control", "--website-redirect", "--no-guess-mime-type"),
}
_DOWNLOADS_ONLY = {"--checksum-mode", "--force-glacier-transfer", "--ignore-glacier-warnings"}
# These would hide the words that tell one failure from another, or ask a question.
_NO_CALL = {"--quiet", "--debug", "--cli-error-format", "--cli-auto-prompt", "--no-cli-pager"}
_SKIP_FILES = {"--dryrun", "--no-overwrite", "--exclude", "--include"}
# `aws s3` lets these values be left out; `aws s3api` does not.
_IMPLIED = {"--request-payer": "requester", "--sse": "AES256", "--sse-c": "AES256"}


class _Option(NamedTuple):
    name: str
    values: list[str]

    def words(self, name: str | None = None) -> list[str]:
        """One value is joined to the name, as it may begin with a dash."""
        values = self.values or ([_IMPLIED[self.name]] if self.name in _IMPLIED else [])
        return [f"{name or self.name}={values[0]}"] if len(values) == 1 else [name or self.name, *values]


def for_download(words: Sequence[str]) -> list[str]:
    """An option that is unknown here is passed on, for the CLI to judge."""
    return [word for each in _parsed(words) if each.name not in _UPLOADS_ONLY for word in each.words()]


def for_upload(words: Sequence[str], sha256: str | None = None) -> list[str]:
    """The hash joins the user's own `--metadata`, as the CLI takes only the last."""
    options = [each for each in _parsed(words) if each.name not in _DOWNLOADS_ONLY]
    if skips := next((each.name for each in options if each.name in _SKIP_FILES), None):
        raise UsageError(f"--aws-output cannot have {skips}: files would be left out without an error")
    if sha256:
        theirs = next(("".join(each.values) for each in options[::-1] if each.name == "--metadata"), "")
        options.append(_Option("--metadata", [_with_hash(theirs.strip(), sha256)]))
    return [word for each in options for word in each.words()]


def for_api(words: Sequence[str], operation: str = "") -> list[str]:
    """Without an `operation`, those that every command takes.

    Raises TransferError where a `put-object` would store the object otherwise than `aws s3 cp` does.
    """
    names = {name: name for name in _EVERY_CALL}
    names |= {"head-object": _CUSTOMER_KEY, "put-object": _CUSTOMER_KEY | _STORAGE}.get(operation, {})
    options = [each for each in _parsed(words) if each.name not in _DOWNLOADS_ONLY]
    if operation == "put-object" and (lost := [each.name for each in options if each.name not in names]):
        raise TransferError(f"aws s3api has no {lost[0]}", permanent=True)
    return [word for each in options if each.name in names for word in each.words(names[each.name])]


def _parsed(words: Sequence[str]) -> Iterator[_Option]:
    options: list[_Option] = []
    for word in words:
        if word.startswith("--") or not options:
            name, equals, value = word.partition("=")
            options.append(_Option(name, [value] if equals else []))
        else:
            options[-1].values.append(word)
    return (each for each in options if each.name not in _NO_CALL)


def _with_hash(metadata: str, sha256: str) -> str:
    """It is JSON, `name=value,...`, or the name of a file, which is left as it is."""
    try:
        return json.dumps(json.loads(metadata or "{}") | {"sha256": sha256})
    except (ValueError, TypeError):
        return metadata if metadata.startswith("file://") else f"{metadata},sha256={sha256}"
