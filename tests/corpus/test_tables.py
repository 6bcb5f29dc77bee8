import json
import zipfile

import numpy as np
import pytest

from devkit.shards import audio
from tests.support.sources import packed, rejects, write_files, write_zip
from wdsproc.tar.writer import npy_bytes

A, B = audio(0.05, 1, format="WAV"), audio(0.05, 2)
CSV = 'file_name,text,speaker\na.wav,"Café, ""noir""",007\nsub/b.flac,plain,8\n'
CLEAN = {
    "a.wav": A,
    "a.json": {"text": 'Café, "noir"', "speaker": "007"},
    "sub/b.flac": B,
    "sub/b.json": {"text": "plain", "speaker": "8"},
}


@pytest.fixture
def pack(cli, tmp_path):
    folder = write_files(tmp_path / "in", {"a.wav": A, "sub/b.flac": B})

    def call(name, table, *flags):
        write_files(folder, {name: table})
        source = folder if name.startswith("metadata") else folder / name
        return cli("pack", source, "-o", tmp_path / "out", "--json", *flags)

    return call


@pytest.mark.parametrize(
    "table",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        'sep=;\nfile_name;text;speaker\na.wav;"Café, ""noir""";007\nsub/b.flac;plain;8\n',
        'file_name\ttext\tspeaker\na.wav\t"Café, ""noir"""\t007\nsub/b.flac\tplain\t8',
        "\n" + CSV.replace("\n", "\n,,\n\n"),
        f"```csv\n{CSV}```\n",
        "Audio,,\nExported on Monday\n\n" + CSV,
        CSV.replace("file_name,text,speaker", "File Name,TEXT,Speaker"),
        CSV.replace("\n", ",,\n"),
        CSV.replace("sub/b", "file_name,text,speaker\n.\\sub\\b"),
        'file_name, text, speaker\na.wav, "Café, ""noir""", 007\nsub/b.flac, plain, 8\n',
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_result(pack, tmp_path, table):
    result = pack("metadata.csv", table)
    assert (result.status, rejects(result)) == (0, {})
    assert packed(tmp_path / "out") == CLEAN


def test_json_lines_keep_their_types_and_a_bad_line_costs_only_itself(pack, tmp_path):
    lines = ['{"file_name": "a.wav", "text": ["x"], "n": 1.5}', "", '{"file_name": ', "[1]", '{"text": "y"}']
    lines += ['{"File_Name": "sub/b.flac", "n": NaN}']
    result = pack("metadata.jsonl", "\r\n".join(lines).encode("utf-8-sig"))
    assert [detail.split(":")[0] for detail in rejects(result).values()] == [
        f"metadata.jsonl, line {n}" for n in (3, 4, 5)
    ]
    assert packed(tmp_path / "out") == CLEAN | {
        "a.json": {"text": ["x"], "n": 1.5},
        "sub/b.json": {"n": None},
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("gone.wav,x,1", "gone.wav does not exist"),
        ("gone.wav,one, two,1", "4 cells where the header has 3"),
        ("gone.wav,x", "2 cells where the header has 3"),
        ('gone.wav,"never closed,1', "quotation marks do not pair up"),
        (",x,1", "file_name names no file"),
        ("sub,x,1", "is not a file"),
        ("metadata.csv,x,1", "not in a known audio format"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_goes_on(pack, tmp_path, row, cause):
    result = pack("metadata.csv", CSV.replace("speaker\n", f"speaker\n{row}\n"))
    (detail,) = rejects(result).values()
    assert result.status == 0 and detail.startswith("metadata.csv, line 2: ") and cause in detail
    assert packed(tmp_path / "out") == CLEAN


@pytest.mark.parametrize(
    ("table", "flags", "cause"),
    [
        ("clip,text\na.wav,x\n", (), "--audio-columns"),
        ("LJ001-0001|Printing|Printing\n", (), "Add a header row"),
        ("file_name,text,Text\na.wav,x,y\n", (), "two columns are named text"),
        ("file_name,text\n\n", (), "has no rows"),
        (CSV, ("--drop-columns", "speeker"), "no column speeker"),
        ("/no/such/root\na.wav\t800\n", (), "--root"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_before_anything_is_written(
    pack, tmp_path, table, flags, cause
):
    result = pack("table.csv", table, *flags)
    assert result.status == 2 and cause in result.err and "table.csv" in result.err
    assert not (tmp_path / "out").exists()


def test_another_code_page_is_refused_until_it_is_named(pack, tmp_path):
    table = "file_name,text\na.wav,привет\n".encode("cp1251")
    refused = pack("metadata.csv", table)
    assert refused.status == 2 and "metadata.csv, line 2 is not UTF-8" in refused.err
    assert "--encoding" in refused.err and not (tmp_path / "out").exists()
    named = pack("metadata.csv", table, "--encoding", "cp1251")
    assert named.status == 0 and "--encoding" not in named.err
    assert packed(tmp_path / "out")["a.json"] == {"text": "привет"}


def test_columns_can_be_named_and_dropped_and_unlisted_audio_is_pointed_out(pack, tmp_path):
    table = "clip,text,raw_a,raw_b\na.wav,x,1,2\n"
    result = pack("metadata.csv", table, "--audio-columns", "clip", "--drop-columns", "raw_*")
    assert packed(tmp_path / "out") == {"a.wav": A, "a.json": {"text": "x"}}
    assert "1 file not packed, being in no row of the metadata: sub/b.flac" in result.err


def test_a_length_with_thousands_marks_is_not_misread(pack, tmp_path):
    pack("train.tsv", ".\na.wav\t16.000\nsub/b.flac\t800.0\n")
    members = packed(tmp_path / "out")
    assert (members["a.json"], members["sub/b.json"]) == ({"n_frames": "16.000"}, {"n_frames": 800})


def test_a_file_is_found_however_its_accents_are_stored(pack, tmp_path):
    write_files(tmp_path / "in", {"e\u0301.wav": A})
    pack("table.csv", "file_name\n\u00e9.wav\n")
    assert list(packed(tmp_path / "out").values()) == [A]


def test_several_audio_columns_are_one_sample(pack, tmp_path):
    pack("metadata.csv", "id,en_file_name,fr_file_name\nx,a.wav,sub/b.flac\n")
    assert packed(tmp_path / "out") == {"x.en.wav": A, "x.fr.flac": B, "x.json": {"id": "x"}}


@pytest.mark.parametrize(
    ("top", "use_root"), [("{}\n", False), ("My data\n\n{}\t\r\n", False), (".\n", False), ("/moved\n", True)]
)
def test_a_manifest_with_a_root_line(pack, tmp_path, top, use_root):
    table = top.format(tmp_path / "in") + "c.wav\tmany\nsub/b.flac\t800\na.wav\t801\n"
    result = pack("train.tsv", table, *(("--root", tmp_path / "in") if use_root else ()))
    assert list(rejects(result)) == ["c"]
    assert list(packed(tmp_path / "out").items()) == [
        ("sub/b.flac", B),
        ("sub/b.json", {"n_frames": 800}),
        ("a.wav", A),
        ("a.json", {"n_frames": 801}),
    ]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ('"Stop, he said', '"Stop, he said'),
        ('"Yes," or "no"', '"Yes," or "no"'),
        ('"Quoted whole"', '"Quoted whole"'),
        ('"As a ""spreadsheet"" saves it"', 'As a "spreadsheet" saves it'),
    ],
)
def test_a_speech_to_text_table_with_a_zip_and_quotes(pack, tmp_path, cell, text):
    banks = npy_bytes(np.ones((7, 80), np.float32))
    entries = write_zip(tmp_path / "elsewhere/all.zip", {"1.flac": B, "2.npy": banks})
    table = (
        f"id\taudio\tn_frames\ttgt_text\nu1\t{entries['1.flac']}\t800\t{cell}\nu2\t{entries['2.npy']}\t7\tb\n"
    )
    assert pack("st.tsv", table, "--root", tmp_path / "elsewhere").status == 0
    assert packed(tmp_path / "out") == {
        "u1.flac": B,
        "u1.json": {"id": "u1", "n_frames": 800, "tgt_text": text},
        "u2.npy": banks,
        "u2.json": {"id": "u2", "n_frames": 7, "tgt_text": "b"},
    }
    index = (tmp_path / "out/__wdsproc__/index/000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["frames"] for line in index] == [{}, {"npy": 7}]


def test_a_zip_entry_must_be_one_whole_stored_member(pack, tmp_path):
    good = write_zip(tmp_path / "in/z.zip", {"1.wav": A, "2.wav": A})["1.wav"]
    offset = int(good.split(":")[1])
    entries = {
        "good": (good, None),
        "shifted": (f"z.zip:{offset + 1}:{len(A)}", "fails the checksum"),
        "short": (f"z.zip:{offset}:100", f"has {len(A)} bytes"),
        "deflated": (write_zip(tmp_path / "in/d.zip", {"1.wav": A}, zipfile.ZIP_DEFLATED)["1.wav"], "zip -0"),
        "segment": ("a.wav:0:400", "does not cut audio"),
    }
    table = "id\taudio\n" + "".join(f"{name}\t{entry}\n" for name, (entry, _) in entries.items())
    found = rejects(pack("st.tsv", table, "--max-rejected", 1))
    assert all(cause in found[name] for name, (_, cause) in entries.items() if cause)
    assert packed(tmp_path / "out") == {"good.wav": A, "good.json": {"id": "good"}}


def texts(out):
    return {name[:-5]: each["text"] for name, each in packed(out).items() if name.endswith(".json")}


@pytest.mark.parametrize("delimiter", "|\t")
def test_quotation_marks_in_different_rows_take_in_none_between(pack, tmp_path, delimiter):
    write_files(tmp_path / "in", {"c.wav": A})
    table = 'file_name|text\na.wav|"He began\nsub/b.flac|went on\nc.wav|and ended"\n'
    assert pack("metadata.csv", table.replace("|", delimiter)).status == 0
    assert texts(tmp_path / "out") == {"a": '"He began', "sub/b": "went on", "c": 'and ended"'}


def test_between_commas_such_a_row_is_rejected_for_its_quotation_marks(pack, tmp_path):
    write_files(tmp_path / "in", {"c.wav": A})
    result = pack("metadata.csv", 'file_name,text\na.wav,"He began\nsub/b.flac,went on\nc.wav,and ended"\n')
    assert texts(tmp_path / "out") == {"sub/b": "went on", "c": 'and ended"'}
    assert "quotation marks do not pair up" in rejects(result)["a"]


@pytest.mark.parametrize("delimiter", "\t|,;")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_quoted_line_break_keeps_both_halves(pack, tmp_path, delimiter, end):
    table = 'path|text\na.wav|"one half\nthe other"\nsub/b.flac|next\n'
    assert not rejects(pack("t.tsv", table.replace("|", delimiter).replace("\n", end)))
    assert texts(tmp_path / "out") == {"a": "one half\nthe other", "sub/b": "next"}


@pytest.mark.parametrize("delimiter", "\t|,;")
@pytest.mark.parametrize("rest", ["the other", "\nthe other", "the other, and more", "other|half"])
def test_a_bare_line_break_rejects_its_sample_by_name(pack, tmp_path, delimiter, rest):
    result = pack("t.tsv", f"path|text\na.wav|one half\n{rest}\nsub/b.flac|next\n".replace("|", delimiter))
    assert "remove the line break" in rejects(result)["a"] and texts(tmp_path / "out") == {"sub/b": "next"}


def test_so_does_one_in_the_first_column(pack, tmp_path):
    result = pack("t.tsv", "text\tpath\nbefore\tsub/b.flac\none half\nthe other\ta.wav\n")
    assert "remove the line break" in rejects(result)["a"] and texts(tmp_path / "out") == {"sub/b": "before"}


@pytest.mark.parametrize("saved", ["cp1251", "utf-8", "utf-8-sig", "utf-16"])
def test_a_named_encoding_garbles_no_file_in_unicode(pack, cli, tmp_path, saved):
    pack("t.csv", "path,text\na.wav,привет\n".encode(saved), "--encoding", "cp1251")
    source = write_files(tmp_path / "tree", {"a.wav": A, "a.txt": "привет".encode(saved)})
    cli("pack", source, "-o", tmp_path / "other", "--encoding", "cp1251")
    assert texts(tmp_path / "out")["a"] == packed(tmp_path / "other")["a.txt"].decode() == "привет"


def test_a_table_has_one_encoding_although_its_first_rows_could_be_utf8(pack, tmp_path):
    pack("t.csv", "path,text\na.wav,谢谢\nsub/b.flac,你好\n".encode("gbk"), "--encoding", "gbk")
    assert texts(tmp_path / "out") == {"a": "谢谢", "sub/b": "你好"}


def test_a_stray_byte_far_down_is_named_before_anything_is_written(pack, tmp_path):
    rows = "".join(f"{number}.wav,привет\n" for number in range(2000))
    result = pack("t.csv", f"path,text\na.wav,a\n{rows}".encode() + "sub/b.flac,café\n".encode("cp1252"))
    assert result.status == 2 and "t.csv, line 2003 is not UTF-8" in result.err
    assert not (tmp_path / "out").exists()


def test_a_manifest_in_a_code_page_is_not_passed_over(cli, tmp_path):
    row = '{"audio_filepath": "a.wav", "text": "привет"}\n'
    source = write_files(tmp_path / "in", {"a.wav": A, "manifest.json": row.encode("cp1251")})
    result = cli("pack", source, "-o", tmp_path / "out")
    assert result.status == 2 and "manifest.json, line 1 is not UTF-8" in result.err
    assert cli("pack", source, "-o", tmp_path / "out", "--encoding", "cp1251").status == 0
    assert texts(tmp_path / "out") == {"a": "привет"}


def test_a_text_file_in_a_code_page_rejects_its_sample(cli, tmp_path):
    source = write_files(tmp_path / "in", {"a.wav": A, "a.txt": "привет".encode("cp1251"), "b.flac": B})
    detail = rejects(cli("pack", source, "-o", tmp_path / "out", "--json"))["a"]
    assert "a.txt: line 1 is not UTF-8" in detail and "--encoding" in detail
