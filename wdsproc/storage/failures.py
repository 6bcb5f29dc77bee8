"""What the failure of a command means. One exit status covers many causes; only its words tell them apart."""

import os
import re

from wdsproc.core.errors import TransferError

PLAIN_AWS = {"AWS_CLI_AUTO_PROMPT": "off", "AWS_CLI_ERROR_FORMAT": "legacy", "AWS_PAGER": ""}
"""Variables that win over the user's settings of version 2, so that it asks nothing and says those words."""

_PERMANENT = re.compile(
    r"\((40[0134]|NoSuch\w+|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch|InvalidObjectState)\)"
    r"|could not be found|Unknown options|Invalid bucket name|aws: error|No such file"
    r"|\((ExpiredToken|InvalidToken|AllAccessDisabled|InvalidArgument|InvalidRequest|InvalidStorageClass)\)"
    r"|Parameter validation failed|s3 commands do not support|Partial credentials"
    r"|returned error: 40[0134]"  # curl's
)
_KEY_TAKEN = re.compile(r"\((PreconditionFailed|ConditionalRequestConflict)\)")
_CANNOT_RUN = (126, 127)
_WRONG_AWS_CALL = (252, 253)  # in version 2: a bad option, a bad configuration
# In the environment, so that loader workers know it however they are started.
_CREDENTIALS_EXIST = "WDSPROC_AWS_CREDENTIALS_EXIST"


class NoCredentials(TransferError):
    """An instance that many processes ask at once turns some away, which looks the same as having none."""


class KeyTaken(TransferError):
    """S3 refused a conditional write, because the key exists or another writer is creating it."""


def expect_credentials() -> None:
    """From now on, their absence is taken to be passing."""
    os.environ.setdefault(_CREDENTIALS_EXIST, "1")


def failure_of(command: str, tool: str, status: int, said: str) -> TransferError | None:
    """`said` is the command's standard error. Any answer from S3 shows that there were credentials."""
    aws = re.search(r"\baws\s", command)
    if aws and "--no-sign-request" not in command and (not status or "when calling the" in said):
        expect_credentials()
    if not status:
        return None
    message = f"{tool} exited with status {status}: {said}".removesuffix(": ")
    if "Unable to locate credentials" in said:
        return NoCredentials(message, permanent=_CREDENTIALS_EXIST not in os.environ)
    lasting = status in _CANNOT_RUN or (aws and status in _WRONG_AWS_CALL) or _PERMANENT.search(said)
    error_class = KeyTaken if _KEY_TAKEN.search(said) else TransferError
    return error_class(message, bool(lasting), "(404)" in said or "(NoSuchKey)" in said)
