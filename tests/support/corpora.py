"""Each corpus in small, laid out as its publisher has it, in the working folder.

A maker returns what must come out: by transcript, the sound, the speaker and the split.
"""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import soundfile

from devkit.shards import tar_bytes, write_tar
from tests.support.sources import write_files, write_parquet

RATE = 16000


def noise(seed, seconds=0.2, channels=1):
    """int16, and like no other."""
    return np.random.default_rng(seed).integers(-9000, 9000, (round(seconds * RATE), channels), np.int16)


def saved(wave, format="FLAC", rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), wave, rate, format=format, **options)
    return file.getvalue()


def lossy(wave, format, subtype):
    """The file, and what it decodes to."""
    data = saved(wave, format, subtype=subtype)
    with soundfile.SoundFile(io.BytesIO(data)) as file:  # `soundfile.read` seeks, which changes last bits
        return data, file.read(dtype="float32", always_2d=True) * 32768


def part(wave, start, end, channel=0):
    return wave[round(start * RATE) : round(end * RATE), channel : channel + 1]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def librispeech(top="LibriSpeech"):
    files, wanted = {"SPEAKERS.TXT": "; the readers"}, {}
    for seed, (split, speaker) in enumerate([("train-clean-100", "19"), ("dev-other", "116")]):
        stem = f"{split}/{speaker}/7/{speaker}-7"
        files[f"{stem}.trans.txt"] = "".join(f"{speaker}-7-000{n} SAID {speaker} {n}\n" for n in (1, 0))
        for n in range(2):
            files[f"{stem}-000{n}.flac"] = saved(wave := noise(2 * seed + n))
            wanted[f"SAID {speaker} {n}"] = wave, speaker, split
    write_files(Path(top), files)
    return wanted


def librispeech_archive():
    wanted = librispeech("unpacked/LibriSpeech")
    shutil.rmtree("unpacked/LibriSpeech/train-clean-100")
    shutil.make_archive("dev-other", "gztar", "unpacked")
    shutil.rmtree("unpacked")
    return {text: about for text, about in wanted.items() if about[2] == "dev-other"}


def libritts():
    files, wanted = {}, {}
    for seed, split in enumerate(["train-clean-360", "test-clean"]):
        stem = f"{split}/{seed}4/9/{seed}4_9_000001_000002"
        files |= {f"{stem}.wav": saved(noise(seed), "WAV"), f"{stem}.normalized.txt": f"Mister {seed}"}
        files |= {f"{stem}.original.txt": f"Mr. {seed}", f"{split}/{seed}4/9/{seed}4_9.book.tsv": "x\ty"}
        wanted[f"Mister {seed}"] = noise(seed), f"{seed}4", split
    write_files(Path("LibriTTS"), files)
    return wanted


def ljspeech():
    table = 'LJ001-0001|"In 1450|"In fourteen fifty\nLJ001-0002|it ends."|it ends."\n'
    files = {f"wavs/LJ001-000{n}.wav": saved(noise(n), "WAV") for n in (1, 2)}
    write_files(Path("LJSpeech-1.1"), files | {"metadata.csv": table, "README": "The LJ Speech Dataset"})
    with tarfile.open("LJSpeech-1.1.tar.bz2", "w:bz2") as archive:
        archive.add("LJSpeech-1.1")
    return {'"In fourteen fifty': (noise(1), None, "train"), 'it ends."': (noise(2), None, "train")}


def common_voice():
    files, wanted, header = {}, {}, "client_id\tpath\tsentence\tup_votes\tage\n"
    sentences = {"train": ['"It opens', "goes on", 'and closes"'], "dev": ["Olá"], "test": ["six"]}
    for split, texts in sentences.items():
        files[f"{split}.tsv"] = header
        for text in texts:
            seed = len(wanted)
            files[f"clips/common_voice_en_{seed}.mp3"], wave = lossy(noise(seed), "MP3", "MPEG_LAYER_III")
            files[f"{split}.tsv"] += f"c{seed}\tcommon_voice_en_{seed}.mp3\t{text}\t2\t\n"
            wanted[text] = wave, f"c{seed}", split
    files["validated.tsv"] = files["train.tsv"]
    write_files(Path("cv-corpus/en"), files)
    return wanted


def mls():
    files, wanted = {"metainfo.txt": "SPEAKER | GENDER"}, {}
    for seed, split in enumerate(["train", "dev"]):
        files[f"{split}/transcripts.txt"] = f"{seed}1_52_000000\tguten tag {seed}\n"
        data, wave = lossy(noise(seed), "OGG", "OPUS")
        files[f"{split}/audio/{seed}1/52/{seed}1_52_000000.opus"] = data
        wanted[f"guten tag {seed}"] = wave, f"{seed}1", split
    write_files(Path("mls_german_opus"), files)
    return wanted


def kaldi():
    call, clip = noise(0, 2, channels=2), noise(1)
    train = {
        "wav.scp": "callA sox audio/call.wav -t wav -r 8000 - remix 1 |\n"
        "callB sph2pipe -f wav -p -c 2 audio/call.wav |\n",
        "segments": "a1 callA 0.10 0.55\nb1 callB 0.5 1.0\na2 callA 1.5 -1\n",
        "text": "a1 hello there\na2 bye\nb1 hi\n",
        "utt2spk": "a1 ann\na2 ann\nb1 bob\n",
    }
    test = {"wav.scp": "u flac -c -d -s audio/u.flac |\n", "text": "u held out\n", "utt2spk": "u cy\n"}
    write_files(Path("audio"), {"call.wav": saved(call, "WAV"), "u.flac": saved(clip)})
    write_files(Path("data/train"), train | {"split2/1/wav.scp": train["wav.scp"]})
    write_files(Path("data/test_eval92"), test)
    return {
        "hello there": (part(call, 0.1, 0.55), "ann", "train"),
        "bye": (part(call, 1.5, 2), "ann", "train"),
        "hi": (part(call, 0.5, 1, 1), "bob", "train"),
        "held out": (clip, "cy", "test_eval92"),
    }


def nemo():
    long, short = noise(0, 3, channels=2), noise(1)
    write_files(Path("nemo"), {"long.wav": saved(long, "WAV"), "short.wav": saved(short, "WAV")})
    rows = [
        {"audio_filepath": "long.wav", "offset": 2, "duration": 0.5, "channel_selector": 1, "text": "late"},
        {"audio_filepath": "short.wav", "duration": 0.2, "text": "whole"},
        {"audio_filepath": "long.wav", "offset": 0.25, "duration": 1.0, "text": "early", "speaker": "s"},
        {"audio_filepath": "long.wav", "duration": 0.4, "text": "its start"},
    ]
    write_files(Path("nemo"), {"dev_manifest.json": lines(rows)})
    return {
        "late": (part(long, 2, 2.5, 1), None, "dev"),
        "whole": (short, None, "dev"),
        "early": (long[4000:20000], "s", "dev"),
        "its start": (long[:6400], None, "dev"),
    }


def _cuts():
    from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

    talk, clip = noise(0, 2, channels=2), noise(1)
    write_files(Path("download/talks"), {"talk.flac": saved(talk), "clip.flac": saved(clip)})
    recordings = RecordingSet.from_recordings(
        Recording.from_file(f"download/talks/{name}.flac") for name in ("talk", "clip")
    )
    supervisions = SupervisionSet.from_segments(
        [
            SupervisionSegment("t1", "talk", 0.2, 0.5, channel=1, text="right", speaker="r"),
            SupervisionSegment("t2", "talk", 1.0, 0.75, channel=0, text="left", speaker="l"),
            SupervisionSegment("c1", "clip", 0, 0.2, text="alone", speaker="a"),
        ]
    )
    wanted = {
        "right": (part(talk, 0.2, 0.7, 1), "r"),
        "left": (part(talk, 1, 1.75), "l"),
        "alone": (clip, "a"),
    }
    return CutSet.from_manifests(recordings, supervisions), wanted


def lhotse():
    cuts, wanted = _cuts()
    Path("manifests").mkdir()
    cuts.to_file("manifests/talks_cuts_train.jsonl.gz")
    cuts.trim_to_supervisions(keep_all_channels=False).filter(lambda cut: cut.id == "t1").map_supervisions(
        lambda each: each.transform_text(str.upper)
    ).to_file("manifests/talks_cuts_test.jsonl.gz")
    held_out = wanted.pop("right")  # which the cuts of `train` list too
    return {text: (*about, "train") for text, about in wanted.items()} | {"RIGHT": (*held_out, "test")}


def shar():
    cuts, wanted = _cuts()
    Path("shar").mkdir()
    cuts.to_shar("shar", {"recording": "flac"}, shard_size=1)
    return {text: (*about, "train") for text, about in wanted.items()}


def libriheavy():
    chapter, wanted = noise(0, 3), {}
    write_files(Path("librilight/small/100/book"), {"one.flac": saved(chapter)})
    source = {"type": "file", "channels": [0], "source": "download/librilight/small/100/book/one.flac"}
    recording = {"id": "small/100/book/one", "sources": [source], "sampling_rate": RATE, "duration": 3.0}
    for subset, split, start in (("small", "train", 0.52), ("test_clean", "test_clean", 2.0)):
        text, name = f"As printed, {subset}.", f"small/100/book/one_{subset}"
        said = {"id": name, "start": 0, "duration": 0.8, "channel": 0, "speaker": "100"}
        said["custom"] = {"texts": [text, text.upper()]}
        cut = {"id": name, "start": start, "duration": 0.8, "channel": 0, "supervisions": [said]}
        data = gzip.compress(lines([cut | {"recording": recording, "type": "MonoCut"}]).encode())
        write_files(Path("libriheavy"), {f"libriheavy_cuts_{subset}.jsonl.gz": data})
        wanted[text] = part(chapter, start, start + 0.8), "100", split
    return wanted


def gigaspeech():
    data, wave = lossy(noise(0, 3), "OGG", "OPUS")
    spans = [
        (0.1, 0.9, "YES <COMMA> NO <PERIOD>", "{XL}"),
        (1, 1.5, "<MUSIC>", "{XL}"),
        (2, 2.5, "WHY", "{DEV}"),
    ]
    segments = [
        {
            "sid": f"POD1_S{n}",
            "speaker": "N/A",
            "begin_time": a,
            "end_time": b,
            "text_tn": text,
            "subsets": [of],
        }
        for n, (a, b, text, of) in enumerate(spans)
    ]
    audio = {"aid": "POD1", "path": "audio/podcast/P0001/POD1.opus", "segments": segments}
    document = json.dumps({"dataset": "GigaSpeech", "audios": [audio]}, indent=2)
    write_files(Path("gigaspeech"), {"GigaSpeech.json": document, audio["path"]: data})
    return {"YES, NO.": (part(wave, 0.1, 0.9), None, "train"), "WHY": (part(wave, 2, 2.5), None, "dev")}


def parquet():
    forms = {
        "train.clean.100": lambda wave, about: {"audio": {"bytes": saved(wave), "path": "a.flac"}, **about},
        "validation": lambda wave, about: {
            "audio": {"array": (wave[:, 0] / 32768).tolist(), "sampling_rate": RATE},
            **about,
        },
        "test.other": lambda wave, about: {
            "turns": [{"audio": {"bytes": saved(wave), "path": None}, **about}]
        },
    }
    for seed, (split, form) in enumerate(forms.items()):
        row = form(noise(seed), {"transcription": f"in {split}", "speaker_id": seed})
        write_parquet(Path(f"dataset/data/{split}-00000-of-00001.parquet"), [row])
    return {f"in {split}": (noise(seed), seed, split) for seed, split in enumerate(forms)}


def saved_to_disk():
    import datasets

    def one(seed):
        return datasets.Dataset.from_list(
            [{"audio": {"bytes": saved(noise(seed)), "path": "a"}, "text_normalized": f"n{seed}"}]
        )

    datasets.DatasetDict(train=one(0), heldout=one(1)).save_to_disk("saved")
    return {"n0": (noise(0), None, "train"), "n1": (noise(1), None, "heldout")}


def fairseq():
    for seed, split in enumerate(["train", "valid"]):
        write_files(Path("clips"), {f"{split}{n}.flac": saved(noise(2 * seed + n)) for n in range(2)})
        manifest = f"{Path('clips').absolute()}\n{split}1.flac\t3200\n{split}0.flac\t3200\n"
        write_files(
            Path("manifest"), {f"{split}.tsv": manifest, f"{split}.wrd": f"{split} ONE\n{split} NIL\n"}
        )
    words = {
        (n, split): f"{split} {word}" for split in ("train", "valid") for n, word in enumerate(["NIL", "ONE"])
    }
    return {text: (noise(seed), None, split) for seed, ((_, split), text) in enumerate(words.items())}


def emilia():
    data, wave = lossy(noise(0), "MP3", "MPEG_LAYER_III")
    about = {"wav": "EN_B00000/mp3/x.mp3", "text": " Hello.", "speaker": "EN_B00000_S00000", "dnsmos": 3.2}
    key = "EN_B00000_S00000_W000000"
    write_tar(
        Path("Emilia/EN/EN-B000000.tar"), {f"{key}.json": json.dumps(about).encode(), f"{key}.mp3": data}
    )
    return {" Hello.": (wave, "EN_B00000_S00000", "train")}


def laion():
    data, wave = lossy(noise(0), "MP3", "MPEG_LAYER_III")
    about = json.dumps({"transcription": "so it goes", "speaker": "x", "start_time_ms": 9000}).encode()
    write_tar(Path("laion/flash_20_voice_snippets_49.tar"), {"7.audio.mp3": data, "7.metadata.json": about})
    return {"so it goes": (wave, "x", "train")}


def nemo_tarred():
    long, short = noise(0, 2), noise(1)
    write_tar(Path("tarred/audio_0.tar"), {"_data_long_v1.wav": saved(long, "WAV")})
    write_tar(Path("tarred/audio_1.tar"), {"_data_short.wav": saved(short, "WAV")})
    rows = [
        {"audio_filepath": "_data_long_v1.wav", "offset": 0.0, "duration": 0.5, "text": "one", "shard_id": 0},
        {
            "audio_filepath": "_data_long_v1-sub1.wav",
            "offset": 1.0,
            "duration": 0.7,
            "text": "two",
            "shard_id": 0,
        },
        {"audio_filepath": "_data_short.wav", "duration": 0.2, "text": "three", "shard_id": 1},
    ]
    write_files(Path("tarred"), {"tarred_audio_manifest.json": lines(rows)})
    waves = {"one": part(long, 0, 0.5), "two": part(long, 1, 1.7), "three": short}
    return {text: (wave, None, "train") for text, wave in waves.items()}


def yodas2():
    wanted = {}
    for n in range(2):
        video, name = noise(n, 2), f"Y6-x_{n}"
        members = {f"./{name}.wav": saved(video, "WAV"), f"./mute{n}.wav": saved(video, "WAV")}
        segments = {
            f"{name}-00000-00000025-00000110": f"first {n}",
            f"{name}-00001-00000150-00000203": f"last {n}",
        }
        segments |= {
            f"{name}-00002-00000120-00000120": "empty",
            f"{name}-00003-00000190-00000900": "past the end",
        }
        text = json.dumps(
            [{"audio_id": name, "text": segments}, {"audio_id": f"mute{n}", "text": {}}], indent=1
        )
        files = {f"audio/0000000{n}.tar.gz": gzip.compress(tar_bytes(members)), f"text/0000000{n}.json": text}
        write_files(Path("yodas2/data/en000"), files)
        wanted |= {
            f"first {n}": (part(video, 0.25, 1.1), None, "train"),
            f"last {n}": (part(video, 1.5, 2), None, "train"),
        }
    return wanted
