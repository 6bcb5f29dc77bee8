"""Calling the aws CLI, without a shell. The CLI finds profiles and AWS_ENDPOINT_URL by itself."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from wdsproc.core.errors import TransferError, UsageError
from wdsproc.storage.backend import FileInfo
from wdsproc.storage.backends.aws_options import for_api, for_download, for_upload
from wdsproc.storage.children import ChildProcess
from wdsproc.storage.failures import KeyTaken
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.scratch import StagedFile, get_temporary_folder

# The ARN of an access point can stand in place of a bucket. It has a slash of its own, and more on Outposts.
_ADDRESS = re.compile(
    r"s3://(arn:[^/]*?:(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+|[^/]*)/?(.*)", re.DOTALL
)
# Without these variables, the CLI prints keys in the locale's encoding.
_UTF_8_ENVIRONMENT = {"PYTHONIOENCODING": "utf-8", "AWS_CLI_OUTPUT_ENCODING": "utf-8"}


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket, or the access point, and the key of an `s3://` address."""
    match = _ADDRESS.fullmatch(url)
    assert match
    return match[1], match[2]


def is_express(url: str) -> bool:
    """Tell whether the address lies in a directory bucket of S3 Express, or behind an access point of one."""
    bucket, _ = split_url(url)
    return re.search(r"--xa?-s3$", bucket) is not None


@dataclass(frozen=True)
class Aws:
    """The calls that wdsproc makes to the CLI. `options` are the user's, as `aws s3 cp` takes them."""

    options: Sequence[str] = ()
    retries: int = 0

    def stream(self, url: str, stall_seconds: float) -> ChildProcess:
        """Start a command that prints the object. It is not retried."""
        argv = [_find_program(), "s3", "cp", url, "-", *for_download(self.options)]
        return ChildProcess(argv, stall_seconds, env=_UTF_8_ENVIRONMENT)

    def get(self, command: str, url: str, path: str, *flags: str) -> None:
        """Download to a local path. `command` is `cp` or `sync`."""
        self._run_s3(command, url, path, *flags, *for_download(self.options))

    def put(self, path: str, url: str, *flags: str, sha256: str | None = None) -> None:
        """Copy from a local path or another address to `url`, with `sha256` in the metadata if given."""
        self._run_s3("cp", path, url, *flags, *for_upload(self.options, sha256))

    def delete_folder(self, url: str) -> None:
        self._run_s3("rm", url, "--recursive", *for_api(self.options))

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """Return the objects whose URLs start with `prefix`, by URL and in order. A stamp is an ETag."""
        bucket, key_prefix = split_url(prefix)
        listed_prefix = key_prefix
        if is_express(prefix):
            listed_prefix = key_prefix[: key_prefix.rfind("/") + 1]  # S3 Express lists only whole folders.
        arguments = [f"--bucket={bucket}", f"--prefix={listed_prefix}"]
        arguments += ["--query", "Contents[].[Key,Size,ETag]"]
        if not recursive:
            arguments += ["--delimiter", "/"]
        rows = self._run_api("list-objects-v2", *arguments) or ()
        listing = {}
        for key, size, etag in sorted(rows):
            if key.startswith(key_prefix) and not key.endswith("/"):
                listing[f"s3://{bucket}/{key}"] = FileInfo(size=size, stamp=etag.strip('"'))
        return listing

    def head(self, url: str) -> dict[str, Any]:
        """Return what `head-object` says of an object, such as its `ContentLength`, `ETag` and `Metadata`."""
        bucket, key = split_url(url)
        return self._run_api("head-object", f"--bucket={bucket}", f"--key={key}")

    def delete(self, url: str) -> None:
        bucket, key = split_url(url)
        self._run_api("delete-object", f"--bucket={bucket}", f"--key={key}")

    def delete_many(self, urls: Sequence[str]) -> bool:
        """Delete objects of one bucket in one request, and tell whether all of them were deleted.

        Not every server has that request.
        """
        bucket, _ = split_url(urls[0])
        request = {"Objects": [{"Key": split_url(url)[1]} for url in urls], "Quiet": True}
        with closing(StagedFile(get_temporary_folder(), json.dumps(request).encode())) as staged:
            try:
                answer = self._run_api(
                    "delete-objects", f"--bucket={bucket}", f"--delete=file://{staged.path}"
                )
            except TransferError:
                return False
        return not (answer and answer.get("Errors"))

    def put_new(self, path: str, url: str) -> bool:
        """Upload a small file in one request unless its key is taken, and tell whether it was stored.

        Raise TransferError if the CLI, the server or one of the user's options does not allow for that.
        """
        bucket, key = split_url(url)
        try:
            self._run_api(
                "put-object", f"--bucket={bucket}", f"--key={key}", f"--body={path}", "--if-none-match=*"
            )
        except KeyTaken:
            return False
        return True

    def _run_s3(self, *arguments: str) -> None:
        self._run(["s3", *arguments, "--only-show-errors"])

    def _run_api(self, operation: str, *arguments: str) -> Any:
        """Run an operation of `aws s3api`. Return its parsed answer, or None if it prints nothing."""
        options = for_api(self.options, operation)
        output = self._run(["s3api", operation, *arguments, "--output", "json", *options])
        if not output:
            return None
        return json.loads(output)

    def _run(self, arguments: Sequence[str]) -> bytes:
        """Run the CLI, with retries, and return its standard output."""

        def attempt() -> bytes:
            # There is no stall limit: a listing is silent until it ends, and the CLI times out its sockets.
            child = ChildProcess([_find_program(), *arguments], stall_seconds=None, env=_UTF_8_ENVIRONMENT)
            with child.open_output("aws") as output:
                return b"".join(output.blocks())

        return call_with_retries(attempt, self.retries)


def _find_program() -> str:
    program = shutil.which("aws")
    if not program:
        raise UsageError("aws: command not found; s3:// needs the AWS CLI on PATH (pip install awscli)")
    return program
