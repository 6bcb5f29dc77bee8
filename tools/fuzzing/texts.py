"""What people write: side tables, `--where`, templates and addresses. Nothing here opens a connection."""

import gzip
import io
import json
import random
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow
import pyarrow.parquet

import wdsproc
from devkit.folders import byte_tokenizer
from devkit.shards import audio, write_tar
from fuzzing.mutations import mutated, reworded
from wdsproc.core.errors import DataError
from wdsproc.folder.recipe import StreamRecipe
from wdsproc.folder.streams import Stream
from wdsproc.samples.events import DroppedSample, Sample, ShardAbort
from wdsproc.samples.expression import Expression
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.fitting import fit_template
from wdsproc.sequences.vocabulary import load_tokenizer
from wdsproc.storage.registry import find_bucket, find_location, has_folders, make_absolute
from wdsproc.storage.sources import Source, redact
from wdsproc.tokenizing.pipeline import DECODING, run_stages

_SCRATCH = TemporaryDirectory(prefix="wdsproc-fuzz-")
_HOME = Path(_SCRATCH.name)
_ROWS = [{"key": key, "text": f"say {key}", "speaker": 7} for key in "ab"]
_SUPERVISION = {
    "id": "s",
    "start": 0.1,
    "duration": 0.2,
    "channel": 0,
    "text": "hi",
    "custom": {"texts": ["hi"]},
}
_METADATA = {"text": "hi", "n": 3, "x": 0.5, "a": {"b": [1, None]}, "ok": True, "speaker_id": "9", "no": None}


def tables() -> list[bytes]:
    """Each begins with a line that gives its file's extension."""

    def lines(*rows: object) -> bytes:
        return b"jsonl\n" + "".join(json.dumps(row) + "\n" for row in rows).encode()

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(_ROWS), parquet := io.BytesIO())
    cut = {"id": "a", "start": 0, "duration": 0.5, "channel": 0, "type": "MonoCut", "custom": {"x": 1}}
    return [
        b'csv\nkey,text,speaker\na,"say, ""a""",7\nb,say b,8\n',
        b"tsv\nclient_id\tpath\tsentence\n7\ta.flac\tsay a\n8\tb.flac\tsay b\n",
        b"txt\na say a\nb say b\n",
        lines(*_ROWS),
        lines(
            *({"audio_filepath": "a.flac", "offset": n / 5, "duration": 0.2, "text": "hi"} for n in range(2))
        ),
        lines(
            cut
            | {"supervisions": [_SUPERVISION], "recording": {"id": "a", "sources": [{"source": "a.flac"}]}}
        ),
        b"json\n" + json.dumps([{"audio_id": "a", "text": {"a-00000-00000010-00000030": "hi"}}]).encode(),
        b"jsonl.gz\n" + gzip.compress(lines(*_ROWS)[6:], mtime=0),
        b"parquet\n" + parquet.getvalue(),
    ]


def in_its_body(data: bytes, chance: random.Random) -> bytes:
    kind, _, body = data.partition(b"\n")
    return kind + b"\n" + (mutated if kind.endswith((b"gz", b"parquet")) else reworded)(body, chance)


@cache
def _shard() -> str:
    return str(write_tar(_HOME / "0.tar", {"a.flac": audio(0.5), "b.flac": audio(0.5)}))


def try_table(data: bytes) -> None:
    """The shard fails, or each of its samples is written or named."""
    kind, _, body = data.partition(b"\n")
    (table := _HOME / f"table.{kind.decode()}").write_bytes(body)
    stages = ("read_samples", "join_side_table", *DECODING[1:])
    *events, last = run_stages([Source(_shard(), table=str(table))], stages)
    assert (
        isinstance(last, ShardAbort)
        or sum(isinstance(event, (Sample, DroppedSample)) for event in events) >= 2
    )
    for sample in (event for event in events if isinstance(event, Sample)):
        assert isinstance(json.loads(sample.members["json"].data), dict) and sample.clips["flac"].samples


def conditions() -> list[bytes]:
    return [
        b"1 < seconds <= 30 and not (clipped > 0.01 or rms_db < -40)",
        b"text in ['hi', \"a\"] or `a`.b == 1 or `my key` != -2.5",
        b"ok and speaker not in (7, '9') and 'h' in text and a.b >= n",
    ]


def try_condition(data: bytes) -> None:
    """What the metadata alone decides, no measure changes."""
    where = Expression(data.decode(errors="surrogateescape"))
    for metadata in (_METADATA, {}, [], "text"):
        try:
            verdict = where(metadata, dict.fromkeys(where.measures, 2.0) | dict.fromkeys(where.labels, "a"))
        except DataError:  # a value that cannot be compared rejects its sample
            continue
        assert verdict in (True, False) and where(metadata, {}) in (None, verdict)


def templates() -> list[bytes]:
    ours = Path(wdsproc.__file__).parent / "sequences" / "templates"
    own = b'extends: tts\ntext: ["{speaker}: {text}", "{text}"]\n'
    own += b'pad: eos\ncode: "<{book}_{code}>"\nfirst_id: 300\n'
    stated = b"row: [bos, 7, text, <a>, audio, eos]\ncodebooks: 2\ncodebook_size: 16\nexpects: {7: x}\n"
    return [*((ours / f"{name}.yaml").read_bytes() for name in ("tts", "asr", "audio")), own, stated]


@cache
def _fitting() -> tuple[object, list[object]]:
    facts = wdsproc.StreamInfo("toy", 16000, 50, codebook_size=16, settings={"codebooks": 2})
    recipe = StreamRecipe.from_codec(facts, wdsproc.CodecSettings("toy"))
    return load_tokenizer(byte_tokenizer(_HOME / "tokenizer")), [
        Stream("toy.npy", "", "toy", True, -1, -2, recipe)
    ]


def try_template(data: bytes) -> None:
    """A row lies within the vocabulary, and gives its codes back."""
    (path := _HOME / "template.yaml").write_bytes(data)
    tokenizer, streams = _fitting()
    maker = fit_template(path, tokenizer, streams, len)
    layout = maker.layout
    template, codes = maker.make_template(CodecRecord(), None), np.arange(10).reshape(2, 5)
    row = template.prompt("hi" if layout.record.text else None, codes, speaker="me")
    assert all(0 <= each < template.vocab_size for each in row)
    try:
        assert np.array_equal(template.codes(row), codes)
    except wdsproc.UsageError as error:
        raise AssertionError("its own row is refused") from error


def addresses() -> list[bytes]:
    return [
        b"hf://datasets/owner/name@refs%2Fconvert%2Fparquet/EN/a-000.tar",
        b"hf://datasets/owner/name/a.tar",
        b"s3://arn:aws:s3:us-east-1:123456789012:accesspoint/point/a/0.tar",
        b"https://me:secret@127.0.0.1:9/a%20b/0.tar?token=secret",
        b"gs://bucket/a/0.tar",
    ]


def try_address(data: bytes) -> None:
    url = data.decode(errors="surrogateescape")
    assert not redact(url).startswith("https://me:secret@")
    assert make_absolute(make_absolute(url)) == make_absolute(url)
    if has_folders(url):
        assert isinstance(find_bucket(url), str) and find_location(url)
