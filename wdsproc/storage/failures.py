"""What the failure of a command such as `aws` or `curl` means.

One exit status covers many causes, so only the command's standard error tells them apart. This is the one
module that reads those words. Other code goes by the class and the fields of the error.
"""

import os
import re

from wdsproc.core.errors import TransferError

PLAIN_AWS_ENVIRONMENT = {"AWS_CLI_AUTO_PROMPT": "off", "AWS_CLI_ERROR_FORMAT": "legacy", "AWS_PAGER": ""}
"""These variables override the user's settings for version 2 of the aws CLI.

With them, the CLI asks no questions, and words its errors as the patterns below expect.
"""

_PERMANENT_ERROR = re.compile(
    r"\((40[0134]|NoSuch\w+|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|InvalidObjectState)\)"
    r"|could not be found|Unknown options|Invalid bucket name|aws: error|No such file"
    r"|\((ExpiredToken|InvalidToken|AllAccessDisabled|InvalidArgument|InvalidRequest|InvalidStorageClass)\)"
    r"|Parameter validation failed|s3 commands do not support|Partial credentials"
    r"|returned error: 40[0134]"  # These are curl's words.
)
_KEY_TAKEN = re.compile(r"\((PreconditionFailed|ConditionalRequestConflict)\)")
# A shell exits with these if a command cannot be run or cannot be found.
_CANNOT_RUN_STATUSES = (126, 127)
# Version 2 of the aws CLI exits with these for a bad option and for a bad configuration.
_WRONG_AWS_CALL_STATUSES = (252, 253)
# The fact is kept in the environment, so that workers know it however they are started.
_CREDENTIALS_EXIST = "WDSPROC_AWS_CREDENTIALS_EXIST"


class NoCredentials(TransferError):
    """The aws CLI found no credentials.

    That can pass. When many processes ask a cloud instance for its credentials at once, the instance turns
    some away, which looks the same as having none.
    """


class KeyTaken(TransferError):
    """S3 refused a conditional write, because the key exists or another writer is creating it."""


def expect_credentials() -> None:
    """Record that AWS credentials exist, so that a later call which finds none is tried again."""
    os.environ.setdefault(_CREDENTIALS_EXIST, "1")


def classify_failure(command: str, tool: str, status: int, stderr: str) -> TransferError | None:
    """Return the error that a command's exit stands for, or None if the command succeeded.

    `tool` is what the message calls the command. Any answer from S3 to a signed request shows that there
    were credentials, and this function records that too.
    """
    runs_aws = re.search(r"\baws\s", command) is not None
    s3_answered = status == 0 or "when calling the" in stderr
    if runs_aws and "--no-sign-request" not in command and s3_answered:
        expect_credentials()
    if status == 0:
        return None

    message = f"{tool} exited with status {status}: {stderr}".removesuffix(": ")
    if "Unable to locate credentials" in stderr:
        return NoCredentials(message, permanent=_CREDENTIALS_EXIST not in os.environ)
    permanent = (
        status in _CANNOT_RUN_STATUSES
        or (runs_aws and status in _WRONG_AWS_CALL_STATUSES)
        or _PERMANENT_ERROR.search(stderr) is not None
    )
    missing = "(404)" in stderr or "(NoSuchKey)" in stderr
    if _KEY_TAKEN.search(stderr):
        return KeyTaken(message, permanent=permanent, missing=missing)
    return TransferError(message, permanent=permanent, missing=missing)
