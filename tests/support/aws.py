"""Either version of the real aws CLI, in a wrapper that logs each call and spoils downloads on request."""

import os
import sys
from pathlib import Path

import pytest

VERSION_1 = Path(sys.executable).with_name("aws")  # These calls are whole processes, and no forks.
VERSION_2 = Path(sys.prefix, "aws2", "bin", "aws")  # where `make test` puts it
both_versions = pytest.mark.parametrize("aws", [1, 2], ids=["aws 1", "aws 2"], indirect=True)
newest_version = pytest.mark.parametrize("aws", [2 if VERSION_2.exists() else 1], indirect=True)

# `whole` runs the real download into a file, so that each fault is made of the object's true bytes.
SCRIPT = """#!/bin/sh
here=$(dirname "$0")
echo "$*" >> "$here/calls"
whole() { "$REAL_AWS" "$@" > "$here/object" || exit; half=$(($(wc -c < "$here/object") / 2)); }
fault=
if [ "$1 $2 $4" = "s3 cp -" ] && [ -s "$here/faults" ]; then
    fault=$(head -n 1 "$here/faults")
    tail -n +2 "$here/faults" > "$here/rest" && mv "$here/rest" "$here/faults"
    whole "$@"
fi
case $fault in
    break) head -c $half "$here/object"; echo "Connection reset by peer" >&2; exit 1 ;;
    short) head -c $half "$here/object" ;;
    restart) head -c $half "$here/object"; cat "$here/object" ;;
    late) cat "$here/object"; echo "checksum mismatch" >&2; exit 1 ;;
    stall) head -c $half "$here/object"; exec sleep 600 ;;
    *) exec "$REAL_AWS" "$@" ;;
esac
"""


class Wrapper:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        (folder / "aws").write_text(SCRIPT)
        (folder / "aws").chmod(0o755)

    def spoil(self, *faults):
        """The next downloads to standard output, one fault each."""
        (self.folder / "faults").write_text("".join(f"{fault}\n" for fault in faults))

    def calls(self):
        """Those made since the last look."""
        calls = (self.folder / "calls").read_text().splitlines()
        (self.folder / "calls").write_text("")
        return calls


@pytest.fixture
def aws(s3, tmp_path, monkeypatch, request):
    second = getattr(request, "param", 1) == 2
    if second and not VERSION_2.exists():
        reason = (
            f"{VERSION_2} is absent: `make test` installs version 2 of the aws CLI if micromamba is on PATH"
        )
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    monkeypatch.setenv("REAL_AWS", str(VERSION_2 if second else VERSION_1))
    wrapper = Wrapper(tmp_path / "wrapper")
    monkeypatch.setenv("PATH", f"{wrapper.folder}{os.pathsep}{os.environ['PATH']}")
    return wrapper


@pytest.fixture
def pauses(monkeypatch):
    """The attempts after which a retry would have waited."""
    attempts = []
    monkeypatch.setattr("wdsproc.storage.retrying.pause_before_retry", lambda n, _: attempts.append(n))
    return attempts
