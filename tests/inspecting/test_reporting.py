"""The report's figures are true, and users' text stays text."""

# ruff: noqa: F811 - fixtures are imported
import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile

from devkit.shards import audio, write_tar
from devkit.toy import TOY
from tests.support.tokens import clip, corpus, make_tokens, stored  # noqa: F401
from wdsproc import Selection
from wdsproc.inspecting.page.chart import histogram

MARKUP = "<img src=x onerror=\"alert('&amp;')\">"


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(cli, tmp_path):
    def call(out, *flags, status=0):
        result = cli("report", out, "-o", tmp_path / "page.html", "--json", *flags)
        assert result.status == status, result.err
        return result.json, Page((tmp_path / "page.html").read_text())

    return call


def test_use_and_entropy_of_each_codebook(report, corpus):
    figures, page = report(corpus)
    for row, found in zip(
        np.concatenate(list(stored(corpus).values()), 1), figures["codebooks"]["toy"], strict=True
    ):
        shares = np.unique(row, return_counts=True)[1] / len(row)
        assert (found["frames"], found["used"]) == (len(row), len(shares))
        assert found["entropy"] == pytest.approx(-(shares * np.log2(shares)).sum())
        assert f"{found['entropy']:.2f} bits" in page.texts
    assert "88 read = 88 written" in page.text and "From all 88 samples in 6 shards" in page.text
    assert "83 in train" in page.text and "no sample was rejected" in page.text
    assert re.search(r"Speed 0 6 [\d.]+ s [\d.,]+×", page.text)
    figures, page = report(corpus, "--max-shards", 2)
    assert figures["shards_read"] == 2 and "a selection of" in page.text and "88 recordings" in page.text


def test_faults_are_named_and_users_text_stays_text(report, tmp_path):
    stereo = io.BytesIO()
    soundfile.write(stereo, np.zeros((44100 * 5, 2)), 44100, format="FLAC")
    captions = [f"</td></table><script>1</script> {'word ' * 80}\ud800", "a " * 75]
    members = {f"{MARKUP}.wav": clip(9), f"{MARKUP}.json": json.dumps({"text": captions}).encode()}
    members |= {f"bad{MARKUP}.flac": b"no audio", "quiet.flac": stereo.getvalue(), "short.wav": clip(2)}
    cut = write_tar(tmp_path / "in" / "cut.tar", {"a.wav": clip(9), "b.wav": clip(40)})
    cut.write_bytes(cut.read_bytes()[:12000])
    out = make_tokens(tmp_path, {MARKUP: members}, selection=Selection(min_seconds=0.1))
    figures, page = report(out, "--clips", 3, "--codec", TOY)
    assert figures["captions"] == {"total": 2, "cut": 1, "samples_without": 2}
    assert {f"bad{MARKUP}", "undecodable_audio", "short", "below_min_seconds", "damaged"} <= set(page.texts)
    assert "</td></table><script>1</script> word" in page.text
    assert "44,100 Hz 1 33.3%" in page.text and "mono 2 66.7%" in page.text
    assert "low entropy in codebook 1, 2, 3, 4" in page.text and "no sample was rejected" not in page.text
    assert not {"script", "img", "link"} & {name for name, _ in page.tags}
    assert all(given.get("src", "data:").startswith("data:") for _, given in page.tags)


def test_clips_play_source_beside_reconstruction(report, tmp_path):
    source = audio(0.3, 5, rate=8000, format="WAV")
    out = make_tokens(tmp_path, {"0": {"a.wav": source}})

    def sounds(page):
        urls = [given["src"] for name, given in page.tags if name == "audio"]
        return [soundfile.read(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]

    assert not sounds(report(out)[1])
    (original, rate), (decoded, codec_rate) = sounds(report(out, "--clips", 4, "--codec", TOY)[1])
    assert (rate, codec_rate) == (8000, 16000)
    assert np.allclose(original, soundfile.read(io.BytesIO(source))[0], atol=1e-4)
    assert np.allclose(decoded[::320], stored(out)["a"][0] / 1024 - 0.5, atol=1e-4)
    shutil.rmtree(tmp_path / "in")
    _, page = report(out, "--clips", 1, "--codec", TOY)
    assert len(sounds(page)) == 1 and "see --sources" in page.text


def test_an_unfinished_or_harmed_folder_says_so(report, corpus, tmp_path):
    out = shutil.copytree(corpus, tmp_path / "out")
    (out / "train/1.tar").unlink()
    (out / "train/2.tar").write_bytes(bytes(512) + (out / "train/2.tar").read_bytes()[512:])
    figures, page = report(out, status=1)
    assert [finding["level"] for finding in figures["findings"]][:2] == ["bad", "bad"]
    assert "0 failed and 1 left" in page.text and "train/2 unreadable" in page.text
    for tar in out.rglob("*.tar"):
        tar.unlink()
    assert "0 of 6" in report(out)[1].texts


@pytest.mark.parametrize(
    "counts", [{0.0: 1}, {10.0: 3_000_000}, {0.3: 2, 0.6: 1}, {0.0: 1, 0.5: 9, 3600.0: 1}]
)
def test_the_histogram_loses_no_recording(counts):
    bars = [
        re.fullmatch(r"(.+) to (.+) s: ([\d,]+) clips?", t) for *_, t in histogram(counts, "s", "clip").bars
    ]
    bars = [(float(bar[1]), float(bar[2]), int(bar[3].replace(",", ""))) for bar in bars if bar]
    assert sum(number for _, _, number in bars) == sum(counts.values())
    assert bars[-1][0] <= max(counts) < bars[-1][1]


def test_a_wrong_call_writes_nothing(cli, corpus, tmp_path):
    for words in ((tmp_path,), (corpus, "--clips", -1), (corpus, "--clips", 1)):
        assert cli("report", *words, "-o", tmp_path / "page.html").status == 2
    assert not (tmp_path / "page.html").exists()


def test_the_page_shows_tables_laid_over_the_samples(cli, report, tmp_path):
    members = {"a.flac": audio(seed=1), "a.json": b'{"speaker": "nobody"}', "b.flac": audio(seed=2)}
    out = tmp_path / "out"
    assert cli("tokenize", write_tar(tmp_path / "0.tar", members), "-o", out, "--codec", TOY).status == 0
    table = tmp_path / "asr.csv"
    table.write_text(f"key,text,speaker\na,{'long words ' * 50},anna\ngone,hello,bob\n")
    assert report(out)[0]["captions"] == {"total": 0, "cut": 0, "samples_without": 2}

    figures, page = report(out, "--metadata", table)
    assert figures["captions"] == {"total": 1, "cut": 1, "samples_without": 1}
    assert list(figures["hours"]["speaker"]) == ["anna"] and figures["tables"] == [str(table)]
    assert f"1 table laid over them: {table}." in page.text and "long words long" in page.text
    assert "no sample fits 1 of the 2 rows" in page.text
