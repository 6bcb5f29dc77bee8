import pytest

from wdsproc.storage.registry import find_location
from wdsproc.storage.sources import redact


@pytest.mark.parametrize(
    "url",
    [
        "https://host/a.tar?X-Amz-Signature=SECRET&x=1",
        "https://me:SECRET@host/a.tar",
        "pipe:curl -sf 'https://host/a.tar?sig=SECRET'",
        "pipe:curl -H 'Authorization: Bearer SECRET' https://host/a.tar",
        'pipe:curl -H "Authorization:Bearer SECRET" https://host/a.tar',
        "pipe:curl -u me:SECRET https://host/a.tar",
        "pipe:HF_TOKEN=SECRET fetch https://host/a.tar",
    ],
)
def test_secrets_are_in_neither_what_is_shown_nor_the_name(url):
    assert "SECRET" not in redact(url) and "https://host/a.tar" in redact(url)
    assert find_location(url) == "https://host/a.tar"


@pytest.mark.parametrize("url", ["/data/what?/a.tar", "s3://bucket/a.tar", "pipe:aws s3 cp s3://b/a.tar -"])
def test_other_addresses_are_shown_as_they_are(url):
    assert redact(url) == url


@pytest.mark.parametrize("url", ["-", "pipe:make-a-tar --now", "pipe:cat 'unclosed.tar"])
def test_a_stream_may_have_no_location(url):
    assert find_location(url) is None
