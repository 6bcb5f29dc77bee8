"""A rerun may add samples and correct their text. Whatever else it would do to finished work needs --redo."""

# ruff: noqa: F811 - fixtures are imported by name

import json
import os
import shutil

import pytest

import wdsproc
from devkit.s3 import s3  # noqa: F401
from devkit.shards import audio, receipt, tar_bytes, tars_of, write_tar
from devkit.toy import TOY
from tests.support.cluster import site, statuses  # noqa: F401
from tests.support.reruns import clip, corpus, files_of, held, losses_in, members, texts, tokenize
from tests.support.sources import write_files
from wdsproc.runtime.driver import FolderJob

TOY_FLAGS = ("--codec", TOY, "--no-clip", "--workers", 0)


@pytest.fixture
def source(tmp_path):
    write_tar(tmp_path / "in/0.tar", members([1, 2, 3, 4]))
    write_tar(tmp_path / "in/1.tar", members([5, 6]))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["tokenize", "repair"])
def run(request, cli, source, out):
    """The command, which has been run once."""

    def again(*flags, shards=source):
        own = TOY_FLAGS if request.param == "tokenize" else ("--workers", 0)
        return cli(request.param, shards, "-o", out, *own, "--json", *flags)

    assert again().status == 0
    return again


def refused(run, out, *flags, **options):
    """Its message, once it is seen that neither the run nor a dry run has changed a file."""
    before = files_of(out)
    results = [run(*flags, "--dry-run", **options), run(*flags, **options)]
    assert [result.status for result in results] == [2, 2] and files_of(out) == before
    assert losses_in(results[0]) == losses_in(results[1]) != [] and "--redo changed" in results[1].err
    return results[1].err


def test_a_rerun_adds_samples_and_corrects_text(run, source, out):
    write_tar(source / "1.tar", members([6, 7, 5], "new {}"))
    assert run().json["run"]["shards"] == 1
    assert held(out) == texts([1, 2, 3, 4]) + [(n, f"new {n}") for n in (5, 6, 7)]


def test_samples_that_are_only_sound_are_known_again(source, out):
    for numbers in ([7], [8, 7]):
        shard = write_tar(source / "2.tar", {f"s{n}.wav": clip(n) for n in numbers})
        assert tokenize(shard, out).samples["written"] == len(numbers)


def test_a_caption_may_move_to_another_field(run, source, out):
    write_tar(
        source / "1.tar", {f"k{n}.{f}": data for n in (5, 6) for f, data in (("wav", clip(n)), ("txt", b"x"))}
    )
    assert run().status == 0 and held(out)[4:] == [(5, "x"), (6, "x")]


@pytest.mark.parametrize(
    ("changed", "said", "left"),
    [
        (members([5]), "1.tar: 1 sample (s6) would go: not in", texts([5])),
        (
            members([5, 6]) | {"s6.wav": clip(7)},
            "1 sample (s6) would get another sound",
            [*texts([5]), (7, "text 6")],
        ),
        (
            members([5, 6]) | {"s6.json": b'{"text": " "}'},
            "1 sample (s6) would lose the text",
            [*texts([5]), (6, " ")],
        ),
        (members([5]) | {"s6.wav": clip(6)}, "1 sample (s6) would lose the text", [*texts([5]), (6, "")]),
        (members([5, 6]) | {"s6.wav": b"noise"}, "s6 is now rejected: undecodable_audio", texts([5])),
    ],
    ids=["a sample", "its sound", "a blank text", "its JSON", "a broken sound"],
)
def test_what_would_go_needs_consent_for_just_that_shard(run, source, out, changed, said, left):
    write_tar(source / "1.tar", changed)
    write_tar(source / "2.tar", members([9]))
    assert said in refused(run, out)
    preview = run("--redo", "changed", "--dry-run")
    assert preview.status == 0 and said in preview.err
    assert [(loss["shard"], loss["keys"]) for loss in preview.json["run"]["would_lose"]] == [("1", ["s6"])]
    first = receipt(out, "0")
    assert run("--redo", "changed").json["run"]["shards"] == 2 and receipt(out, "0") == first
    assert held(out) == sorted(texts([1, 2, 3, 4, 9]) + left) and run().json["run"]["shards"] == 0


def test_other_text_is_guarded_too_but_a_number_is_not_text(run, source, out):
    def with_json(**fields):
        write_tar(source / "1.tar", members([5, 6]) | {"s6.json": json.dumps(fields).encode()})

    with_json(text=["a", "b"], about={"speaker": "19"}, score=3)
    assert run().status == 0
    with_json(text=["a"], about={})
    message = refused(run, out)
    assert "would lose the text" in message and "would lose the about.speaker" in message
    with_json(sentence=["c", "d"], about={"speaker": 19})
    assert run().status == 0


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (tar_bytes(members([1, 2, 3, 4]))[:4000], "truncated"),
        (b"", "empty_file"),
        (b"<html>403</html>", "not_a_tar"),
    ],
    ids=["cut short", "emptied", "an error page"],
)
def test_a_source_that_goes_bad_is_reported_and_its_shard_stays(run, source, out, content, code):
    (source / "0.tar").write_bytes(content)
    assert f"{source / '0.tar'} is damaged: {code}" in refused(run, out)
    assert run("--redo", "damaged").status == run("--redo", "corrupt").status == 2
    assert held(out) == texts(range(1, 7)) and wdsproc.status(out).exit_code == 0


def test_another_corpus_under_the_same_names_is_refused(run, out, tmp_path):
    other = tmp_path / "other"
    for number in range(3):
        write_tar(other / f"{number}.tar", {"s1.wav": clip(10 + number), "s5.wav": clip(20 + number)})
    assert "--root" in run(shards=other).err
    assert "would get another sound" in refused(run, out, "--root", other, shards=other)
    assert run("--root", tmp_path, shards=other).status == 0 and len(held(out)) == 12
    assert run().json["run"]["skipped"] == 2  # the first corpus keeps its names


def test_a_renamed_source_is_not_written_twice(run, source, out):
    (source / "0.tar").rename(source / "7.tar")
    assert "0.tar: 4 samples (s1, s2, s3 and others) would be written again" in refused(run, out)
    assert run("--redo", "changed").status == 0
    assert list(tars_of(out)) == ["1.tar", "7.tar"] and held(out) == texts(range(1, 7))
    assert wdsproc.status(out).shards["total"] == 2


def test_the_same_corpus_under_another_root_is_not_written_twice(run, out, tmp_path):
    assert "would be written again" in refused(run, out, "--root", tmp_path)


def test_a_sample_that_has_moved_is_taken_out_of_its_old_shard_and_the_others_stay(run, source, out):
    (source / "0.tar").unlink()
    write_tar(source / "2.tar", members([7, 8, 9]) | {"other.wav": clip(2), "other.txt": b"moved"})
    assert "0.tar: 1 sample (s2) would be written again" in refused(run, out)
    assert run("--redo", "changed").status == 0
    assert held(out) == sorted([*texts([1, 3, 4, 5, 6, 7, 8, 9]), (2, "moved")])
    assert receipt(out, "0")["counts"] == {"read": 4, "written": 3, "filtered": 1, "rejected": 0}
    assert wdsproc.check(out).exit_code == 0 and run().json["run"]["shards"] == 0


def test_text_that_a_moved_sample_would_lose_is_named(run, source, out):
    (source / "1.tar").unlink()
    write_tar(source / "2.tar", {"s5.wav": clip(5)})
    assert "1.tar: 1 sample (s5) would lose the text" in refused(run, out)


def test_no_sample_is_taken_out_for_a_shard_that_will_fail(source, out):
    tokenize(source, out)
    (source / "1.tar").unlink()
    write_tar(source / "2.tar", members([5, 6]) | {f"junk{n}.wav": b"noise" for n in range(5)})
    assert tokenize(source, out, redo="changed").exit_code == 1 and held(out) == texts(range(1, 7))


def test_a_sample_returns_to_its_first_shard_when_the_second_gives_it_up(source, out):
    tokenize(source / "0.tar", out)
    tokenize(write_tar(source / "1.tar", members([4, 5])), out, redo="changed")
    write_tar(source / "1.tar", members([5]))
    assert tokenize(source, out, redo="changed").exit_code == 0 and held(out) == texts(range(1, 6))


def test_a_copy_under_other_keys_is_not_written_twice(run, source, out):
    copy = write_tar(source / "2.tar", {f"{n}.wav": clip(n) for n in (5, 6)})
    assert "1.tar: 2 samples (s5, s6) would be written again" in refused(run, out, shards=copy)


def test_a_table_that_grows_or_is_corrected_has_only_those_shards_encoded(source, out, tmp_path):
    def run(shards, corrected=0):
        table.write_text(
            "".join(f"s{n} {'new' if n == corrected else 'line'}\n" for n in range(1, 5 + shards))
        )
        return tokenize(source, out, table).run["shards"]

    table = tmp_path / "table.txt"
    assert run(2) == 2
    write_tar(source / "2.tar", members([7]))
    assert [run(3), run(3), run(3, corrected=5), run(3)] == [1, 0, 1, 1] and wdsproc.status(out).complete
    assert held(out) == [(n, "line") for n in range(1, 8)]


def test_a_renamed_source_is_not_written_twice_although_an_earlier_shard_has_its_sound(run, source, out):
    write_tar(source / "2.tar", {"again.wav": clip(2)})
    assert run().status == 0
    renamed = (source / "2.tar").rename(source / "7.tar")
    assert "2.tar: 1 sample (again) would be written again" in refused(run, out, shards=renamed)
    assert run("--redo", "changed", shards=renamed).status == 0
    assert list(tars_of(out)) == ["0.tar", "1.tar", "7.tar"]
    assert held(out) == sorted([*texts(range(1, 7)), (2, "")])


def test_a_corpus_may_have_one_clip_in_two_of_its_shards(run, source, out):
    later = write_tar(source / "2.tar", members([7]) | {"again.wav": clip(2)})
    assert run(shards=later).status == 0 and [number for number, _ in held(out)].count(2) == 2


def test_silence_is_no_repeat(source, out):
    silence = audio(0.1, format="WAV")[:44] + bytes(3200)
    tokenize(write_tar(source / "2.tar", {"a.wav": silence}), out)
    (source / "2.tar").rename(source / "3.tar")
    assert tokenize(source / "3.tar", out).exit_code == 0


def test_a_refusal_in_mid_run_leaves_the_folder_complete_once_it_is_undone(run, source, out):
    more = [write_tar(source / f"1{n}.tar", members([10 + n])) for n in range(9)]
    run()
    write_tar(source / "2.tar", members([7]))
    renamed = [path.rename(path.with_stem(f"9{path.stem}")) for path in more]
    result = run()
    assert result.status == 2 and "these shards were not written" in result.err
    assert held(out) == texts([*range(1, 8), *range(10, 19)]) and not wdsproc.status(out).complete
    for path, old in zip(renamed, more, strict=True):
        path.rename(old)
    assert run().status == 0 and wdsproc.status(out).complete


def test_a_source_that_changes_after_the_dry_run_is_refused_all_the_same(source, out, monkeypatch):
    def begin(*arguments):
        write_tar(source / "1.tar", members([5]))
        return real(*arguments)

    tokenize(source, out)
    write_tar(source / "1.tar", members([5, 6], "new {}"))
    real = FolderJob._require_consent
    monkeypatch.setattr(FolderJob, "_require_consent", begin)
    with pytest.raises(wdsproc.UsageError, match=r"1 sample \(s6\) would go"):
        tokenize(source, out)
    assert held(out) == texts(range(1, 7))


@pytest.mark.parametrize("redo", [None, "changed", "all"])
def test_the_wrong_table_deletes_nothing(source, out, tmp_path, redo):
    right, wrong = tmp_path / "right.txt", tmp_path / "wrong.txt"
    right.write_text("".join(f"s{n} line {n}\n" for n in range(1, 7)))
    wrong.write_text("x1 a line\n")
    tokenize(source, out, right)
    before = tars_of(out)
    if redo:
        assert tokenize(source, out, wrong, redo=redo).exit_code == 1
    else:
        with pytest.raises(wdsproc.UsageError, match="s1 is now rejected: no_metadata"):
            tokenize(source, out, wrong)
    assert tars_of(out) == before and len(wdsproc.load(out)) == 6
    assert tokenize(source, out, right).run["shards"] == 0 and wdsproc.status(out).complete


def test_tokens_stay_when_a_split_is_deleted_to_free_the_disk(tmp_path, out):
    audio, packed = (
        write_files(tmp_path / "in", corpus([1, 2], "train/") | corpus([3], "dev/")),
        tmp_path / "p",
    )
    wdsproc.pack(audio, packed)
    tokenize(packed, out)
    for gone, following in (("train", corpus([4], "test/")), ("dev", corpus([5], "train/"))):
        shutil.rmtree(audio / gone), shutil.rmtree(packed / gone)
        write_files(audio, following)
        assert wdsproc.pack(audio, packed).exit_code == 0 and tokenize(packed, out).run["shards"] == 1
    assert held(out) == texts(range(1, 6)) and wdsproc.status(out).complete
    assert tokenize(packed, out, redo="changed").run["shards"] == 0 and len(held(out)) == 5


def test_a_staging_folder_that_is_used_again_is_refused(tmp_path, out):
    wdsproc.pack(write_files(tmp_path / "a", corpus([1, 2])), tmp_path / "staging")
    tokenize(tmp_path / "staging", out)
    shutil.rmtree(tmp_path / "staging")
    wdsproc.pack(write_files(tmp_path / "b", corpus([3, 4])), tmp_path / "staging")
    with pytest.raises(wdsproc.UsageError, match=r"000000.tar: 2 samples \(s1, s2\) would go"):
        tokenize(tmp_path / "staging", out)
    assert held(out) == texts([1, 2])


@pytest.mark.parametrize("flags", [(), ("--redo", "all")])
@pytest.mark.parametrize("name", ["1.tar", "2.tar", "more/sizes.json"])
def test_the_users_own_files_are_kept(run, source, out, name, flags):
    own = tar_bytes({"mine.txt": b"my own" * 2000})
    write_files(out, {name: own})
    write_tar(source / "2.tar", members([7])), write_tar(source / "more/0.tar", members([8]))
    result = run(*flags)
    assert result.status == 2 and f"{out / name}, which wdsproc did not write" in result.err
    assert (out / name).read_bytes() == own


def test_a_file_that_the_user_puts_in_the_place_of_a_failed_shard_is_kept(source, out):
    write_tar(source / "2.tar", {"a.wav": b"noise"})
    assert tokenize(source, out).shards["failed"] == 1
    (out / "2.tar").write_bytes(b"my own")
    write_tar(source / "2.tar", members([7]))
    with pytest.raises(wdsproc.UsageError, match="which wdsproc did not write"):
        tokenize(source, out)


@pytest.mark.parametrize("lost", ["receipts/0.json", "index/0.jsonl"])
def test_a_tar_is_guarded_without_one_of_its_records(run, source, out, lost):
    (out / "__wdsproc__" / lost).unlink()
    write_tar(source / "0.tar", members([1, 2, 3]))
    assert "1 sample (s4) would go" in refused(run, out)


def test_a_cut_tar_is_guarded_by_its_index(run, source, out):
    os.truncate(out / "0.tar", 2000)
    write_tar(source / "0.tar", members([1, 2, 3]))
    assert "1 sample (s4) would go" in refused(run, out)


def test_all_ranks_stop_together_and_one_says_why(site):
    site.rerun_finishes()
    before = files_of(site.out)
    for path in site.shards[2:5]:
        path.write_bytes(b"")
    jobs = site.ranks(2)
    assert statuses(jobs) == [2, 2] and files_of(site.out) == before
    assert sum(job.err.count("4 samples (s00, s01, s02 and others) would go") for job in jobs) == 3


def test_a_task_of_a_job_array_takes_no_sample_from_another_tasks_refused_shard(source, out):
    tokenize(source, out)
    write_tar(source / "0.tar", members([1, 2, 3]))
    write_tar(source / "1.tar", members([4, 5, 6]))
    for rank, fate in enumerate(["would go", "would be written again"]):
        with pytest.raises(wdsproc.UsageError, match=rf"0.tar: 1 sample \(s4\) {fate}"):
            tokenize(source, out, rank=rank, world_size=2)
    assert held(out) == texts(range(1, 7))


def test_on_s3(s3, source):
    tokenize(source / "1.tar", s3 / "out")
    before = s3.tars("out")
    write_tar(source / "1.tar", members([5]))
    with pytest.raises(wdsproc.UsageError, match=r"1.tar: 1 sample \(s6\) would go"):
        tokenize(source / "1.tar", s3 / "out")
    assert s3.tars("out") == before
    write_tar(source / "1.tar", members([5, 6], "new {}"))
    assert tokenize(source / "1.tar", s3 / "out").run["shards"] == 1 and b"new 6" in s3.get("out/1.tar")
    assert not [key for key in s3.keys("out/") if "replacing" in key or key.endswith(".lease")]
    s3.put("out/0.tar", b"my own")
    with pytest.raises(wdsproc.UsageError, match="which wdsproc did not write"):
        tokenize(source, s3 / "out")
