"""What moto lacks: S3 Express and access points, in front of it, and an instance's metadata service."""

import http.client
import json
import re
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest

from devkit.s3 import KEYS, endpoint
from devkit.web import Handler, serving

ZONE = "--use1-az4--x-s3"
ACCOUNT = "123456789012"
NEVER = "2999-01-01T00:00:00Z"
SESSION = (
    "<CreateSessionResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
    f"<SessionToken>c</SessionToken><Expiration>{NEVER}</Expiration></Credentials></CreateSessionResult>"
)


class _Continuing(Handler):
    protocol_version = "HTTP/1.1"  # or each upload waits a second for its `100 Continue`


def _pass_on(request):
    """A directory bucket, and an access point, stand for the plain bucket of their name."""
    address = urlsplit(request.path)
    point = re.match(rf"([\w-]+)-{ACCOUNT}\.", request.headers["Host"])
    path, query = (f"/{point[1]}" if point else "") + address.path, parse_qs(address.query, True)
    if "session" in query:
        return request.reply(SESSION.encode())
    if ZONE in path and not re.fullmatch(r"(.*/)?", query.get("prefix", [""])[0]):
        return request.reply(b"<Error><Code>InvalidRequest</Code><Message>A prefix</Message></Error>", 400)
    headers = {name: value for name, value in request.headers.items() if name not in ("Host", "Expect")}
    headers["Authorization"] = (
        headers["Authorization"].replace("s3express", "s3").replace("s3-outposts", "s3")
    )
    with closing(http.client.HTTPConnection(urlsplit(endpoint()).netloc)) as moto:
        moto.request(request.command, f"{path.replace(ZONE, '')}?{address.query}", request.body, headers)
        answer = moto.getresponse()
        body = answer.read()
    if ZONE in path and "list-type" in query:
        rows = re.findall(rb"<Contents>.*?</Contents>", body)
        body = re.sub(rb"<Contents>.*?</Contents>", lambda _: rows.pop(), body)  # in no useful order
    passed = {k: v for k, v in answer.headers.items() if re.match("etag|last-mod|x-amz-meta", k, re.I)}
    length = answer.headers["Content-Length"] if request.command == "HEAD" else None
    return request.reply(body, answer.status, length, **passed)


@pytest.fixture
def front(s3, monkeypatch):
    """It is the proxy too, as an access point's host has a name of its own, which nothing may look up."""
    with serving(_pass_on, _Continuing) as server:
        for name in ("HTTP_PROXY", "http_proxy", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def instance(s3, monkeypatch):
    """The only source of credentials. It gives none while its function `busy` says so."""

    def answer(request):
        if request.command == "PUT":
            return request.reply(b"token")
        if request.path.endswith("/security-credentials/"):
            return request.reply(status=429) if server.busy() else request.reply(b"role")
        keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": NEVER}
        return request.reply(json.dumps(keys).encode())

    with serving(answer) as server:
        server.busy = lambda: False
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        for name in ("AWS_EC2_METADATA_DISABLED", *(name for name in KEYS if "KEY" in name)):
            monkeypatch.delenv(name)
        yield server
