import json
import unicodedata

import polars as pl
import pytest

from lidbench import UserError
from lidbench.tasks.manifest.reader import read_manifest, write_manifest

CLEAN = """path,language,split,speaker,start,end
a/1.wav,eng,train,s1,0.5,2.25
a/2.wav,nor,dev,007,,
a/3.wav,nan,test,s3,1.0,3.0
"""
VARIANTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";")
    .replace(".5", ",5")
    .replace(".25", ",25"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and empty rows": "My corpus, 2024\n\n" + CLEAN.replace("\na/2", "\n,,,,,\n\na/2"),
    "header case and synonyms": CLEAN.replace("path,language", " Wav Path , LANG"),
    "split synonyms": CLEAN.replace("dev", "Validation").replace("train", "TRAIN"),
    "full stops and full width": CLEAN.replace("eng,train", "ｅｎ,train.").replace(
        "nor,dev", "nor.,ｄｅｖ"
    ),
    "Windows separators": CLEAN.replace("a/", "a\\"),
    "other spellings": CLEAN.replace("eng", "English").replace("nor", "NO"),
    "spaces and a trailing separator": CLEAN.replace(",", " , ").replace("\n", ",\n"),
    "onset and offset": CLEAN.replace("start,end", "onset,offset"),
    "begin and a comment": CLEAN.replace("start", "begin") + "# checked in May\n",
    "Excel's separator line": "sep=;\r\n" + CLEAN.replace(",", ";"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "units in the header": CLEAN.replace("start,end", "Start (s),End time [sec]"),
    "clock times": CLEAN.replace("0.5,2.25", '0:00.5,"00:00:02,250"'),
    "R's empty cells": CLEAN.replace("007,,", "007,NA,NA"),
    "joined with their marks": CLEAN.replace("a/3", "\ufeff" + CLEAN.split()[0] + "\na/3"),
    "all at once": "\ufeffsep=;\r\nMy corpus;;\r\n;;\r\n"
    + CLEAN.replace("path,language", "File , Label")
    .replace(",", ";")
    .replace(".5;2.25", ",5;2,25")
    .replace("a/", "a\\")
    .replace("eng;train", "EN;Training")
    .replace("nor;dev", "no;valid")
    .replace("\n", ";;;\r\n;;\r\n"),
    "a repeated header": CLEAN.replace("a/3", CLEAN.split()[0] + "\na/3"),
}


def read(tmp_path, text, name="m.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return read_manifest(tmp_path / name).clips


def test_a_clean_manifest(tmp_path):
    clips = read(tmp_path, CLEAN)
    assert clips.select("id", "language", "speaker", "end", "origin").rows() == [
        ("a/1.wav@0.5-2.25", "eng", "s1", 2.25, "m.csv line 2"),
        ("a/2.wav", "nor", "007", None, "m.csv line 3"),
        ("a/3.wav@1.0-3.0", "nan", "s3", 3.0, "m.csv line 4"),
    ]
    assert clips["path"][0] == str(tmp_path / "a" / "1.wav")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(variant, tmp_path):
    assert (
        read(tmp_path, VARIANTS[variant])
        .drop("origin")
        .equals(read(tmp_path, CLEAN).drop("origin"))
    )


def test_json_lines_and_parquet_read_like_csv(tmp_path):
    clean = read(tmp_path, CLEAN).drop("origin")
    table = pl.read_csv(tmp_path / "m.csv", schema_overrides={"speaker": pl.String})
    table.write_parquet(tmp_path / "m.parquet")
    table.write_ndjson(tmp_path / "m.jsonl")
    for name in ("m.parquet", "m.jsonl"):
        assert read_manifest(tmp_path / name).clips.drop("origin").equals(clean)


def test_an_offset_and_a_duration_make_a_span(tmp_path):
    row = {"audio_filepath": "a.wav", "label": "en", "offset": 2, "duration": 1.5}
    assert read(tmp_path, json.dumps(row), "m.jsonl").select("start", "end").row(0) == (2, 3.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,tongue\na.wav,en\n", "no 'language' column.*tongue"),
        ("path,language\n", "lists no clips"),
        ("path,language\na.wav,en\nb.wav,\n", "No language:\n  m.csv line 3"),
        ("path,language,split\na.wav,en,train\nb.wav,fr,\n", "No split.*\n  m.csv line 3"),
        ("path,language,split\na.wav,en,../up\n", "file name"),
        ("path,language,start\na.wav,en,1:75\n", "line 2: 1:75"),
        ("path,language,start_sample,end_sample\na.wav,en,0,9\n", "'start_sample' and"),
        ("path,language,start,stop\na.wav,en,0,160000\n", "beyond 24 hours.*\n.*line 2"),
        ("path,language\na.wav,en\n".encode("utf-16-le").decode(), "not UTF-8"),
        ('path,language,end\na.wav,en,2.5\nb.wav,en,"1,234"\n', "thousands"),
        ("path,language,start,end\na.wav,en,3,2\n", "not after the start"),
        ("path,language\na.wav,en\na.wav,fr\n", "more than once"),
        ("path,language,start,until\na.wav,en,0,1\na.wav,en,1,2\n", "no 'end'"),
        ("path,language\na.wav,en,extra\n", "line 2 has 3 cells"),
        ('path,language,text\na.wav,en,"oh\nb.wav,fr,no"\n', "line 2 opens a double quote"),
        pytest.param(
            f"path,language,text\na.wav,en,{'x' * 200_000}\n",
            "line 2 has 200,009 characters, and the limit for a cell is 131,072",
            id="a large cell",
        ),
        ("path,language,vocals\na.wav,en,3-2\n", "not a list of spans"),
    ],
)
def test_a_fault_is_named(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_quotes_in_text_survive(tmp_path):
    text = 'path\tlanguage\ttext\na.wav\ten\t"Oh\nb.wav\ten\t"A," she said, "b."\n'
    assert read(tmp_path, text)["text"].to_list() == ['"Oh', '"A," she said, "b."']


def test_quotes_in_tab_separated_text_are_not_those_of_a_csv(tmp_path):
    text = 'text\tlanguage\tpath\nSo, "oh\ten\ta.wav\nYes, no\ten\tb.wav\n'
    assert read(tmp_path, text)["text"].to_list() == ['So, "oh', "Yes, no"]


def test_a_clock_time_is_the_same_number_as_its_seconds(tmp_path):
    clips = read(tmp_path, "path,language,start,end\na.wav,en,1:23.45,2:03:04.1\n")
    assert clips.select("start", "end").row(0) == (83.45, 7384.1)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding, tmp_path):
    (tmp_path / "m.csv").write_bytes("path,language\né.wav,en\n".encode(encoding))
    with pytest.raises(UserError, match="not UTF-8"):
        read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_match_however_they_are_composed(form, tmp_path):
    path = tmp_path / unicodedata.normalize("NFC", "é") / unicodedata.normalize("NFD", "ñ.wav")
    path.parent.mkdir()
    path.touch()
    text = unicodedata.normalize(form, "path,language,speaker\né/ñ.wav,en,Zoë\n")
    clips = read(tmp_path, text)
    assert path.samefile(clips["path"][0])
    assert clips.select("id", "speaker").row(0) == ("\xe9/\xf1.wav", "Zo\xeb")


def test_a_row_may_start_with_a_hash(tmp_path):
    assert read(tmp_path, "title,path,language\n# 1 Crush,a.wav,en\n")["title"][0] == "# 1 Crush"


@pytest.mark.parametrize(
    ("header", "row", "count", "limit"),
    [
        ("path,language", "{0}.wav,l{0}", 5001, "5,001 languages"),
        ("path,language,split", "{0}.wav,en,s{0}", 1001, "1,001 splits"),
        ("path,language", "a", 5_000_001, "5,000,001 rows"),
        ("path,language," + ",".join(map(str, range(999))), "a.wav,en", 1, "1,001 columns"),
    ],
    ids=["languages", "splits", "rows", "columns"],
)
def test_what_is_beyond_a_limit_is_refused(header, row, count, limit, tmp_path):
    rows = "".join(f"{row.format(n)}\n" for n in range(count)) if "{" in row else f"{row}\n" * count
    with pytest.raises(UserError, match=f"{limit}.*the limit is"):
        read(tmp_path, f"{header}\n{rows}")


def test_a_written_manifest_reads_back(tmp_path):
    read(tmp_path, 'path,language,vocals,note\na.wav,en,1.5-3 4-5,"x, ""y"""\nb.wav,fr,none,\n')
    corpus = read_manifest(tmp_path / "m.csv")
    write_manifest(corpus, tmp_path / "again.csv")
    again = read_manifest(tmp_path / "again.csv").clips
    assert again.drop("origin").equals(corpus.clips.drop("origin"))
    assert again["vocals"].to_list() == [[[1.5, 3], [4, 5]], []]
