"""Stand-ins on loopback for the Hugging Face Hub, Google Cloud Storage and Azure Blob Storage."""

import hashlib
import json
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from devkit.web import TOKEN, Hub, ranged


@pytest.fixture
def hub(web, monkeypatch):
    web.answer = Hub(web.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", web.url)
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
        web.url + "/{repo_id}/resolve/{revision}/{filename}",
    )
    return web.answer


def _listing(objects, query):
    prefix, delimiter = (query.get(name, [""])[0] for name in ("prefix", "delimiter"))
    below = {name: name[len(prefix) :] for name in sorted(objects) if name.startswith(prefix)}
    folders = {prefix + rest.partition("/")[0] + "/" for rest in below.values() if delimiter and "/" in rest}
    return [name for name in below if not name.startswith(tuple(folders))], sorted(folders)


def google(objects):
    def about(name):
        generation = str(int(hashlib.sha1(objects[name]).hexdigest()[:8], 16))
        return {
            "kind": "storage#object",
            "bucket": "b",
            "name": name,
            "size": str(len(objects[name])),
            "generation": generation,
        }

    def answer(request):
        address = urlsplit(request.path)
        name, query = unquote(address.path.partition("/o")[2].lstrip("/")), parse_qs(address.query)
        if request.command == "POST":
            _, head, body = request.body.split(request.body.partition(b"\n")[0])[:3]
            name = json.loads(head.partition(b"\n\n")[2])["name"]
            objects[name] = body.partition(b"\n\n")[2][:-1]
        if not name:
            names, folders = _listing(objects, query)
            found = {"kind": "storage#objects", "items": list(map(about, names)), "prefixes": folders}
        elif name not in objects:
            return request.reply(b'{"error": {"code": 404, "message": "No such object"}}', 404)
        elif query.get("alt") == ["media"]:
            return ranged(request, objects[name])
        else:
            found = about(name)
            if request.command == "DELETE":
                del objects[name]
        return request.reply(json.dumps(found).encode(), Content_Type="application/json")

    return answer


def azure(objects):
    def tag(name):
        return hashlib.sha1(objects[name]).hexdigest()

    def answer(request):
        address = urlsplit(request.path)
        name, query = unquote(address.path.partition("/account/b")[2].lstrip("/")), parse_qs(address.query)
        if query.get("comp") == ["list"]:
            names, folders = _listing(objects, query)
            rows = [f"<BlobPrefix><Name>{each}</Name></BlobPrefix>" for each in folders]
            rows += [
                f"<Blob><Name>{each}</Name><Properties><Etag>{tag(each)}</Etag><BlobType>BlockBlob</BlobType>"
                f"<Content-Length>{len(objects[each])}</Content-Length></Properties><Metadata/></Blob>"
                for each in names
            ]
            page = (
                f'<EnumerationResults ContainerName="b"><Blobs>{"".join(rows)}</Blobs></EnumerationResults>'
            )
            return request.reply(page.encode(), Content_Type="application/xml")
        if request.command == "PUT":
            objects[name] = request.body
            return request.reply(status=201)
        if not name:
            return request.reply()
        if name not in objects:
            return request.reply(status=404, x_ms_error_code="BlobNotFound")
        if request.command == "DELETE":
            del objects[name]
            return request.reply(status=202)
        return ranged(request, objects[name], ETag=f'"{tag(name)}"', x_ms_blob_type="BlockBlob")

    return answer
