"""A real S3 server (moto) on loopback. Import the `s3` fixture into a test module to use it."""

import functools
import logging
import os
import uuid

import pytest

from devkit import warm_aws

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": "us-east-1"}


@functools.cache
def endpoint():
    """One server for the whole test run, on a daemon thread."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return f"http://127.0.0.1:{server.get_host_and_port()[1]}"


@functools.cache
def client():
    import boto3

    return boto3.client("s3", endpoint_url=endpoint())


def environment():
    """Points the aws CLI at our server, and away from the developer's own profiles."""
    return KEYS | {
        "AWS_ENDPOINT_URL": endpoint(),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


class Bucket:
    """A fresh bucket. `url` is `s3://NAME`, and `bucket / key` is the URL of a key."""

    def __init__(self):
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.client = client()
        self.client.create_bucket(Bucket=self.name)

    def __str__(self):
        return self.url

    def __truediv__(self, key):
        return f"{self.url}/{key}"

    def put(self, key, data, **options):
        self.client.put_object(Bucket=self.name, Key=key, Body=data, **options)
        return self / key

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def tars(self, prefix):
        """As `tars_of` gives them for a local folder."""
        keys = (key for key in self.keys(f"{prefix}/") if key.endswith(".tar"))
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in keys}


@pytest.fixture
def s3(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{warm_aws.start()}{os.pathsep}{os.environ['PATH']}")
    os.environ.pop("WDSPROC_AWS_CREDENTIALS_EXIST", None)  # which an earlier test's calls have shown
    return Bucket()
