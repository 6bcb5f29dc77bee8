"""The aws CLI, started without a shell. It finds profiles and AWS_ENDPOINT_URL by itself."""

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
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import StagedFile, temporary_home

# In place of a bucket, an access point's ARN, which has slashes of its own. On Outposts it has more.
_ADDRESS = re.compile(r"s3://(arn:[^/]*?:(?:outpost[/:][^/:]+[/:])?accesspoint[/:][^/]+|[^/]*)/?(.*)", re.S)
# Or the CLI prints keys in the locale's encoding.
_UTF_8 = {"PYTHONIOENCODING": "utf-8", "AWS_CLI_OUTPUT_ENCODING": "utf-8"}


def split_url(url: str) -> tuple[str, str]:
    found = _ADDRESS.fullmatch(url)
    assert found
    return found[1], found[2]


def is_express(url: str) -> bool:
    """Whether it lies in a directory bucket, or behind the access point of one."""
    return bool(re.search(r"--xa?-s3$", split_url(url)[0]))


@dataclass(frozen=True)
class Aws:
    options: Sequence[str] = ()
    retries: int = 0

    def stream(self, url: str, stall_seconds: float) -> ChildProcess:
        return ChildProcess(
            [self._program(), "s3", "cp", url, "-", *for_download(self.options)], stall_seconds, _UTF_8
        )

    def get(self, command: str, url: str, path: str, *flags: str) -> None:
        """By `cp` or `sync`."""
        self._s3(command, url, path, *flags, *for_download(self.options))

    def put(self, path: str, url: str, *flags: str, sha256: str | None = None) -> None:
        self._s3("cp", path, url, *flags, *for_upload(self.options, sha256))

    def delete_folder(self, url: str) -> None:
        self._s3("rm", url, "--recursive", *for_api(self.options))

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """The objects whose URL starts with `prefix`, by URL, in order."""
        bucket, key = split_url(prefix)
        asked = key[: key.rfind("/") + 1] if is_express(prefix) else key  # which lists only whole folders
        arguments = [f"--bucket={bucket}", f"--prefix={asked}", "--query", "Contents[].[Key,Size,ETag]"]
        rows = self._api("list-objects-v2", *arguments, *([] if recursive else ["--delimiter", "/"]))
        files = sorted(row for row in rows or () if row[0].startswith(key) and not row[0].endswith("/"))
        return {f"s3://{bucket}/{name}": FileInfo(size, tag.strip('"')) for name, size, tag in files}

    def head(self, url: str) -> dict[str, Any]:
        bucket, key = split_url(url)
        return self._api("head-object", f"--bucket={bucket}", f"--key={key}")

    def delete(self, url: str) -> None:
        bucket, key = split_url(url)
        self._api("delete-object", f"--bucket={bucket}", f"--key={key}")

    def delete_many(self, urls: Sequence[str]) -> bool:
        """Delete objects of one bucket in one request, which not every server has. Say whether all went."""
        request = {"Objects": [{"Key": split_url(url)[1]} for url in urls], "Quiet": True}
        with closing(StagedFile(temporary_home(), json.dumps(request).encode())) as staged:
            try:
                bucket = split_url(urls[0])[0]
                answer = self._api("delete-objects", f"--bucket={bucket}", f"--delete=file://{staged.path}")
            except TransferError:
                return False
        return not (answer and answer.get("Errors"))

    def put_new(self, path: str, url: str) -> bool:
        """Upload a small file in one request, and say whether it was stored: it is not if the key is taken.

        Raises TransferError where the CLI, the server or one of our options does not allow for that.
        """
        bucket, key = split_url(url)
        try:
            self._api(
                "put-object", f"--bucket={bucket}", f"--key={key}", f"--body={path}", "--if-none-match=*"
            )
        except KeyTaken:
            return False
        return True

    def _s3(self, *arguments: str) -> None:
        self._run(["s3", *arguments, "--only-show-errors"])

    def _api(self, operation: str, *arguments: str) -> Any:
        options = for_api(self.options, operation)
        return json.loads(self._run(["s3api", operation, *arguments, "--output", "json", *options]) or "null")

    def _run(self, arguments: Sequence[str]) -> bytes:
        def call() -> bytes:
            # No stall limit: a listing is silent until it ends, and the CLI times out its own sockets.
            with ChildProcess([self._program(), *arguments], None, _UTF_8).incoming("aws") as output:
                return b"".join(output.blocks())

        return retried(call, self.retries)

    @staticmethod
    def _program() -> str:
        program = shutil.which("aws")
        if not program:
            raise UsageError("aws: command not found; s3:// needs the AWS CLI on PATH (pip install awscli)")
        return program
