"""A folder holds just what its exports report, and only files that an export wrote are ever removed."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle

import pytest

import wdsproc
from devkit import forked
from devkit.folders import write_folder
from devkit.s3 import s3  # noqa: F401
from tests.support.rows import small, small_parts, spoken  # noqa: F401
from tests.support.sources import load_dataset
from wdsproc.core.errors import TransferError
from wdsproc.exporting import delivery, destination
from wdsproc.exporting.record import RECORDS_FOLDER, md5_of_file
from wdsproc.folder import bundles
from wdsproc.storage.backends.aws import Aws
from wdsproc.storage.backends.s3 import S3Store

pytestmark = pytest.mark.usefixtures("small_parts")
HOLDOUT = "--holdout speaker=0.3"
WHERE = "--where speaker!='s1'"
# For each format: its flags, and a codec that it takes.
FORMATS = {
    "npy": ("--format npy", "mimi"),
    "fairseq": ("--format fairseq", "neucodec"),
    "parquet": ("--format parquet", "mimi"),
    "rows": ("--template audio", "mimi"),
    "megatron": ("--format megatron --template audio", "mimi"),
    "memmap": ("--format memmap --template audio", "mimi"),
    "neutts": ("--format neutts", "neucodec"),
    "qwen3tts": ("--format qwen3tts", "qwen3tts"),
}


def contents(folder):
    """Return every file's bytes, and None for every folder, by path."""
    found = {}
    for path in folder.rglob("*"):
        found[str(path.relative_to(folder))] = path.read_bytes() if path.is_file() else None
    return found


def files(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


def objects(bucket):
    return {key.removeprefix("out/"): bucket.get(key) for key in bucket.keys("out/")}


def samples(codec, number, first):
    made = spoken(codec, number, first, speakers=3)
    return [(key, about | {"text": "Say it.", "ref_audio": "voice.wav"}, codes) for key, about, codes in made]


class Exporter:
    """Runs exports of six training samples of three speakers, and two test samples."""

    def __init__(self, cli, folder):
        self.cli = cli
        self.folder = folder
        self.out = folder / "out"
        self.format = "npy"

    def words(self, flags, out=None, tokens=None):
        format_flags, codec = FORMATS[self.format]
        tokens = tokens or self.folder / codec
        if not tokens.exists():
            firsts = {"train/0": (3, 0), "train/1": (3, 3), "test/0": (2, 10)}
            write_folder(tokens, codec, {name: samples(codec, *each) for name, each in firsts.items()})
        common = ["export", tokens, "-o", out or self.out, "--json", "--workers", 0]
        return [*common, *format_flags.split(), *flags.split()]

    def run(self, flags="", **places):
        result = self.cli(*self.words(flags, **places))
        assert result.status == 0, result.err
        return result

    def refused(self, flags="", **places):
        """Check that the export exits with status 2 and changes nothing, and return its message."""
        before = contents(self.out)
        result = self.cli(*self.words(flags, **places))
        assert result.status == 2 and contents(self.out) == before
        return result.err

    def fresh(self, *exports):
        """Return a new folder that these exports have been run into."""
        folder = self.folder / "fresh"
        shutil.rmtree(folder, ignore_errors=True)
        for flags in exports:
            self.run(flags, out=folder)
        return folder

    def forget(self):
        """Make the export one of release 2, which wrote the same files and no record."""
        shutil.rmtree(self.out / RECORDS_FOLDER)


@pytest.fixture
def export(cli, tmp_path):
    return Exporter(cli, tmp_path)


@pytest.mark.parametrize("name", FORMATS)
def test_each_export_leaves_what_it_would_in_a_new_folder(export, name):
    export.format = name
    export.run()
    for flags in (HOLDOUT, WHERE, f"--split train {HOLDOUT}", "--split train"):
        assert "--overwrite" in export.refused(flags)
        export.run(f"{flags} --overwrite")
        assert contents(export.out) == contents(export.fresh(flags))
        export.run(flags)


def test_held_out_and_filtered_arrays_leave_the_training_files(export):
    export.run("--split train")
    assert "remove 2 files (u1.npy, u4.npy)" in export.refused(f"--split train {WHERE}")
    result = export.run(f"--split train {WHERE} --holdout speaker=0.5 --overwrite")
    training = {path.stem for path in export.out.glob("*.npy")}
    held_out = {path.stem for path in export.out.glob("validation/*.npy")}
    assert sorted([training, held_out], key=min) == [{"u0", "u3"}, {"u2", "u5"}]
    assert result.json["splits"] == {"train": 2, "validation": 2}


@pytest.mark.parametrize(
    ("name", "earlier", "gone"),
    [
        ("fairseq", "--parts 2", "train_1_2.km"),
        ("megatron", "--length 90", "left_out.jsonl"),
        ("megatron", "--template tts --tokenizer {small}", "tokenizer"),
    ],
)
def test_files_that_only_an_earlier_export_needed_go(export, small, name, earlier, gone):
    export.format = name
    export.run(earlier.format(small=small))
    assert (export.out / gone).exists()
    export.run("--overwrite")
    assert contents(export.out) == contents(export.fresh("")) and not (export.out / gone).exists()


def test_another_corpus_or_format_replaces_the_export(export, tmp_path):
    repeated = write_folder(tmp_path / "repeated", "mimi", dict.fromkeys("ab", samples("mimi", 1, 50)))
    export.run(tokens=repeated)
    assert (export.out / "renamed.jsonl").exists()
    for export.format, flags in (("npy", ""), ("rows", WHERE), ("parquet", WHERE), ("npy", "")):
        export.run(f"{flags} --overwrite")
        assert contents(export.out) == contents(export.fresh(flags))


def test_the_same_samples_in_other_files_stay_until_other_samples_are_chosen(export):
    for export.format in ("npy", "megatron"):
        export.run()
    assert (export.out / "u1.npy").exists() and (export.out / "train.bin").exists()
    assert "u1.npy" in export.refused(WHERE)
    export.run(f"{WHERE} --overwrite")
    assert contents(export.out) == contents(export.fresh(WHERE))


@pytest.mark.parametrize("name", ["npy", "fairseq", "megatron", "memmap", "qwen3tts"])
def test_exports_of_other_splits_stay(export, name):
    export.format = name
    export.run(f"--split train {HOLDOUT}")
    export.run("--split test")
    export.run("--split train --overwrite")
    assert contents(export.out) == contents(export.fresh("--split test", "--split train"))
    export.run()
    assert contents(export.out) == contents(export.fresh(""))


def test_a_shared_file_stays_while_another_split_needs_it(export):
    export.format = "megatron"
    export.run("--split train")
    export.run("--split test")
    assert "template.json" in export.refused("--split train --length 4000 --overwrite")
    export.format = "npy"
    export.run(f"--split train {WHERE} --overwrite")
    assert (export.out / "template.json").exists() and not (export.out / "train.bin").exists()


def test_a_card_is_never_taken_from_another_split(export):
    export.format = "parquet"
    export.run("--split train")
    assert "README.md" in export.refused("--split test --overwrite")
    assert load_dataset(export.out).num_rows == {"train": 6}


@pytest.mark.parametrize(("shard", "earlier"), [("train-clean/0", "train-clean"), ("en/0", "en")])
def test_the_same_shards_under_another_splits_name_are_replaced(export, tmp_path, shard, earlier):
    export.format = "megatron"
    tokens = write_folder(tmp_path / "named", "mimi", {shard: samples("mimi", 2, 0)})
    export.run(f"--split {earlier}", tokens=tokens)
    export.run("--split train --overwrite", tokens=tokens)
    assert [path.name for path in export.out.glob("*.bin")] == ["train.bin"]


def test_the_users_files_stay(export):
    own = ["notes.txt", "mine.npy", "train.jsonl", "pitch/u1.npy", "validation/notes.txt"]
    for name in own:
        (export.out / name).parent.mkdir(parents=True, exist_ok=True)
        (export.out / name).write_bytes(b"mine")
    export.run(HOLDOUT)
    export.run(f"{WHERE} --overwrite")
    assert files(export.out) == files(export.fresh(WHERE)) | dict.fromkeys(own, b"mine")


@pytest.mark.parametrize(("name", "changed"), [("npy", "u1.npy"), ("parquet", "README.md")])
def test_a_file_that_the_user_changed_is_neither_removed_nor_replaced(export, name, changed):
    export.format = name
    export.run()
    (export.out / changed).write_bytes((export.out / changed).read_bytes()[:-1] + b"?")
    assert changed in export.refused(f"{WHERE} --overwrite")
    (export.out / changed).unlink()
    export.run(f"{WHERE} --overwrite")
    assert contents(export.out) == contents(export.fresh(WHERE))


@pytest.mark.parametrize("linked", ["validation", "test/u10.npy", RECORDS_FOLDER])
def test_no_link_is_followed(export, tmp_path, linked):
    export.run(HOLDOUT)
    elsewhere = tmp_path / "elsewhere"
    (elsewhere / linked).parent.mkdir(parents=True)
    (export.out / linked).rename(elsewhere / linked)
    (export.out / linked).symlink_to(elsewhere / linked)
    before = contents(elsewhere)
    assert linked in export.refused("--split train --overwrite")
    assert contents(elsewhere) == before


@pytest.mark.parametrize("name", ["../mine.npy", "{folder}/mine.npy", "a/../../mine.npy", "a\0"])
def test_a_record_cannot_lead_out_of_the_folder(export, tmp_path, name):
    export.run()
    mine = tmp_path / "mine.npy"
    mine.write_bytes(b"mine")
    (path,) = (export.out / RECORDS_FOLDER).iterdir()
    record = json.loads(path.read_text())
    record["files"][name.format(folder=tmp_path)] = md5_of_file(mine)
    path.write_text(json.dumps(record))
    assert "no path inside the export" in export.refused("--overwrite") and mine.exists()
    path.write_text("{")
    assert "not a readable record" in export.refused("--overwrite")


@pytest.mark.parametrize("name", FORMATS)
def test_an_export_without_a_record_is_replaced_only_if_nothing_of_it_would_stay(export, name):
    export.format = name
    for flags in (HOLDOUT, WHERE):
        shutil.rmtree(export.out, ignore_errors=True)
        export.run()
        export.forget()
        export.refused(flags)
        if name == "npy":
            assert "move or delete" in export.refused(f"{flags} --overwrite")
        else:
            export.run(f"{flags} --overwrite")
            assert contents(export.out) == contents(export.fresh(flags))


def test_the_users_own_card_is_kept(export):
    export.format = "parquet"
    export.out.mkdir()
    (export.out / "README.md").write_text("Mine.")
    assert "README.md" in export.refused("--overwrite")


def test_the_same_export_gives_a_record_to_one_that_has_none(export):
    export.run()
    export.forget()
    export.run()
    export.run(f"{HOLDOUT} --overwrite")
    assert contents(export.out) == contents(export.fresh(HOLDOUT))


@pytest.mark.parametrize(
    ("name", "earlier", "named"), [("npy", HOLDOUT, "validation/"), ("fairseq", "--parts 2", "train_0_2")]
)
def test_unrecorded_files_are_noticed_beside_a_recorded_split(export, name, earlier, named):
    export.format = name
    export.run(f"--split train {earlier}")
    export.forget()
    export.run("--split test")
    assert named in export.refused("--split train --overwrite")
    export.run(f"--split train {earlier}")


def test_unrecorded_arrays_of_samples_that_the_tokens_have_lost_are_noticed(export, tmp_path):
    export.run()
    export.forget()
    fewer = write_folder(tmp_path / "fewer", "mimi", {"train/0": samples("mimi", 3, 0)})
    assert "3 files" in export.refused("--overwrite", tokens=fewer)


@pytest.mark.parametrize("flags", ["", "--split train", "--split test"])
def test_held_out_arrays_that_release_2_left_among_the_training_files_are_noticed(export, flags):
    export.run()
    export.forget()
    for path in list(export.out.glob("test/*")):
        path.rename(export.out / path.name)
    assert "2 files (u10.npy, u11.npy)" in export.refused(f"{flags} --overwrite")


def test_a_training_key_does_not_lead_into_a_held_out_folder(export, tmp_path):
    ((_, about, codes),) = samples("mimi", 1, 0)
    shards = {"train/0": [("test/a", about, codes)], "test/0": [("a", about, codes)]}
    export.run(tokens=write_folder(tmp_path / "keys", "mimi", shards))
    assert {name for name in files(export.out) if name.endswith(".npy")} == {"test_/a.npy", "test/a.npy"}


def die_while_delivering(words):
    """Run the command, and kill it before the change to the disk that the variable CHANGES counts to."""
    apply_changes = delivery.apply_changes
    calls = count()

    def deadly(function):
        def call(*arguments, **options):
            if next(calls) == int(os.environ["CHANGES"]):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    def apply_until_killed(*arguments):
        for name in ("replace", "unlink", "rmdir"):
            setattr(os, name, deadly(getattr(os, name)))
        apply_changes(*arguments)

    bundles.LEAST_BYTES = 1  # as `small_parts` does for the run that resumes this one
    delivery.apply_changes = apply_until_killed
    forked.wdsproc(words)


def test_a_kill_at_any_change_leaves_no_file_unrecorded(export):
    """The next export is in turn the same one, and another."""
    wanted_by_flags = {flags: contents(export.fresh(flags)) for flags in ("", f"{HOLDOUT} {WHERE}")}
    for changes, (next_flags, wanted) in enumerate(cycle(wanted_by_flags.items())):
        export.run(f"{HOLDOUT} --overwrite")
        job = forked.Job(export.words("--overwrite"), {"CHANGES": changes}, die_while_delivering)
        status = job.wait()
        names = [path.name for path in export.out.glob("[!.]*/*.npy")]
        assert not any((export.out / name).exists() for name in names)
        export.run(f"{next_flags} --overwrite")
        assert contents(export.out) == wanted
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert changes > 8


def test_of_two_exports_at_once_that_need_one_card_only_one_succeeds(export):
    export.format = "parquet"
    export.out.mkdir()
    commands = [export.words(f"--split {split} --overwrite") for split in ("train", "test")]
    jobs = [forked.Job(words, {}) for words in commands]
    statuses = [job.wait() for job in jobs]
    assert sorted(statuses) == [0, 2]
    assert load_dataset(export.out).num_rows == jobs[statuses.index(0)].json["splits"]


@pytest.fixture
def remote(export, s3, monkeypatch):
    """Export to the bucket, in few parts, as each call of aws is slow."""
    monkeypatch.setattr("wdsproc.folder.bundles.LEAST_BYTES", 1 << 20)
    return lambda flags: export.cli(*export.words(flags, out=s3 / "out"))


def test_on_s3_an_interrupted_export_replaces_only_what_is_recorded(export, remote, s3, monkeypatch):
    for name, data in files(export.fresh("--split train", "--split test")).items():
        s3.put(f"out/{name}", data)
    s3.put("out/notes.txt", b"mine")
    flags = f"--split train {HOLDOUT}"
    with monkeypatch.context() as patch:
        patch.setattr(S3Store, "copy_to_top", lambda *_, **__: None)
        assert remote(f"{flags} --overwrite").status == 1
    assert remote(f"{flags} --overwrite").status == 0
    assert objects(s3) == files(export.fresh(flags, "--split test")) | {"notes.txt": b"mine"}


def test_on_s3_unrecorded_and_changed_files_are_kept(export, remote, s3):
    recorded = files(export.fresh("--split test"))
    unrecorded = {name: data for name, data in recorded.items() if name.endswith(".npy")}
    for before in (unrecorded, recorded | {"test/u10.npy": b"changed"}):
        for name, data in before.items():
            s3.put(f"out/{name}", data)
        result = remote(f"--split test {WHERE} --overwrite")
        assert result.status == 2 and "u10.npy" in result.err and objects(s3) == before


def test_on_s3_two_splits_can_be_exported_at_once(export, remote, s3):
    wanted = files(export.fresh("--split train", "--split test"))
    options = {"tokens": export.folder / "mimi", "out": s3 / "out", "format": "npy", "workers": 0}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda split: wdsproc.export(split=split, **options), ["train", "test"]))
    assert objects(s3) == wanted


def test_on_s3_an_export_waits_for_its_turn(remote, s3, monkeypatch):
    monkeypatch.setattr(destination, "_MAX_WAITING_SECONDS", 0)
    mark = s3.put("out/.wdsproc-export/0123-train/turn", b"")
    result = remote("--split test")
    assert result.status == 1 and mark in result.err
    assert all(name.startswith(".wdsproc-export/") for name in objects(s3))


def test_files_go_one_by_one_where_a_server_cannot_do_many(export, remote, s3, monkeypatch):
    for name, data in files(export.fresh("--split test")).items():
        s3.put(f"out/{name}", data)
    run = Aws._run

    def without_copies_and_batches(self, arguments):
        if "delete-objects" in arguments or sum(word.startswith("s3://") for word in arguments) == 2:
            raise TransferError("NotImplemented", permanent=True)
        return run(self, arguments)

    monkeypatch.setattr(Aws, "_run", without_copies_and_batches)
    export.format = "parquet"
    assert remote(f"--split test {WHERE} --overwrite").status == 0
    assert objects(s3) == files(export.fresh(f"--split test {WHERE}"))
