import numpy as np
import pytest

from devkit.shards import audio
from wdsproc import Selection
from wdsproc.audio.decoding import decode_members, filter_by_length
from wdsproc.samples.captions import add_captions, make_clip_ids
from wdsproc.samples.events import Sample
from wdsproc.tar.scanner import Member, MemberState

SHORT, LONG = audio(0.1), audio(0.3)
PAIR = {"en.flac": SHORT, "fr.flac": LONG, "json": b"{}"}


def decoded(members, state=MemberState.WHOLE, **options):
    sample = Sample("k", 0, {f: Member(f"k.{f}", 0, len(d), d, state) for f, d in members.items()})
    selection = Selection(**options)
    (event,) = filter_by_length(decode_members([sample], selection), selection)
    return event


@pytest.mark.parametrize(
    "members, options, clips, carried",
    [
        (PAIR, {}, ["en.flac", "fr.flac"], ["json"]),
        (PAIR, {"audio_fields": ("FR",)}, ["fr.flac"], ["json"]),
        (PAIR, {"audio_fields": ("en.flac",), "keep_audio": True}, ["en.flac"], list(PAIR)),
        (PAIR, {"audio_fields": ("en",), "max_seconds": 0.1}, ["en.flac"], ["json"]),
        ({"wav": SHORT, "flac": LONG}, {"audio_fields": ("mp3", "flac", "wav")}, ["flac"], []),
        ({"sound": SHORT, "bin": b"1"}, {"audio_fields": ("sound",)}, ["sound"], ["bin"]),
    ],
)
def test_which_recordings_are_taken(members, options, clips, carried):
    sample = decoded(members, **options)
    assert (list(sample.clips), list(sample.members)) == (clips, carried)


@pytest.mark.parametrize(
    "members, options, code, words",
    [
        (PAIR | {"fr.flac": LONG[:-9]}, {}, "undecodable_audio", "k.fr.flac"),
        (PAIR | {"json": b"{"}, {}, "bad_json", "k.json"),
        (PAIR, {"audio_fields": ("en", "de")}, "missing_audio", "no de field, only en.flac, fr.flac, json"),
        (PAIR, {"min_seconds": 0.2}, "below_min_seconds", "en.flac is 0.100 s"),
        (PAIR, {"max_seconds": 0.2}, "above_max_seconds", "fr.flac is 0.300 s"),
    ],
)
def test_a_sample_is_left_out_whole(members, options, code, words):
    problem = decoded(members, **options).problem
    assert (problem.code, problem.key) == (code, "k")
    assert words in problem.detail


def test_only_a_member_that_proves_itself_survives_doubt():
    assert isinstance(decoded(PAIR, MemberState.DOUBTFUL), Sample)
    assert decoded({"wav": audio(format="WAV")}, MemberState.DOUBTFUL).problem.code == "broken_member"


def test_any_member_can_be_named_as_the_caption_and_other_clip_ids_are_not_overwritten():
    (sample,) = add_captions(
        [decoded({"flac": SHORT, "lab": b"a dog\n"})], named := Selection(None, ("lab",))
    )
    np.testing.assert_array_equal(sample.arrays["clip.npy"], make_clip_ids(["a dog"])[0])
    sample.members["clip.npy"] = Member("k.clip.npy", 0, 1, b"1")
    assert next(add_captions([sample], named)).problem.code == "field_clash"
