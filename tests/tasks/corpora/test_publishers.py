"""VoxLingua107, ML-SUPERB, Common Voice and JamendoLyrics in their own layouts."""

import csv
import itertools
import shutil
import string
import unicodedata
from pathlib import Path

import polars as pl
import pytest
from helpers import SHARED_CORPORA, needs_shared

from lidbench import UserError
from lidbench.tasks.corpora import open_corpus, prepare
from lidbench.tasks.corpora.ml_superb import FEW_SHOT_IDS
from lidbench.tasks.manifest import labels

FORMATS = SHARED_CORPORA / "formats"
VOX_NAME = "__U__S0---0753.910-0762.010.wav"


@pytest.mark.parametrize("train", ["", "train/"])
def test_voxlingua_dev_is_the_test_set(put, source, train):
    put(f"{train}iw/-A42eBN__2Q{VOX_NAME}")
    put(f"{train}jw/_A42eBNqp2Q{VOX_NAME}")
    put(f"{train}jw/stray.wav")
    put(f"dev/iw/0A42eBNqp2Q{VOX_NAME}")
    corpus = open_corpus(str(source))
    assert (corpus.name, corpus.official) == ("voxlingua107", True)
    assert sorted(corpus.clips.select("language", "split", "speaker", "start").rows()) == [
        ("heb", "test", "0A42eBNqp2Q", None),
        ("heb", "train", "-A42eBN__2Q", None),
        ("jav", "train", "_A42eBNqp2Q", None),
    ]
    assert list(corpus.excluded.values()) == [1]
    assert open_corpus(str(source / "dev")).clips["split"].to_list() == ["test"]


def test_voxlingua_dev_files_are_dropped_from_train(put, source):
    for name in ("en/A", "en/B", "de/C", "dev/en/A", "dev/nl/C"):
        put(f"{name}A42eBNqp2Q{VOX_NAME}")
    corpus = open_corpus(str(source))
    assert corpus.clips.filter(split="train")["speaker"].to_list() == ["BA42eBNqp2Q"]
    assert len(corpus.clips.filter(split="test")) == 2
    assert corpus.excluded == {"training files that are also in dev": 2}


def test_a_publishers_layout_outranks_a_packed_copy(put, source):
    clip = put(f"en/0A42eBNqp2Q{VOX_NAME}")
    pl.DataFrame({"audio": [clip.read_bytes()]}).write_parquet(source / "train.parquet")
    assert open_corpus(str(source)).clips["path"].to_list() == [str(clip)]


def test_voxlingua_without_dev_leaves_the_splits_to_be_made(put, source):
    put(f"en/0A42eBNqp2Q{VOX_NAME}")
    corpus = open_corpus(str(source))
    assert (corpus.official, corpus.clips["split"].to_list()) == (False, [None])


def ml_superb_language(put, folder, prefix, lists, long=()):
    for name, numbers in lists.items():
        ids = {number: f"{prefix}_{number:06}" for number in numbers}
        lines = [f'{clip}\toriginal\tit\'s [noise]  "text"\n' for clip in ids.values()]
        put(f"eighth_version/{folder}/transcript_{name}.txt", "".join(lines) + "short line\n")
        for number, clip in ids.items():
            seconds = 20.5 if number in long else 20
            put(f"eighth_version/{folder}/wav/{clip}.wav", seconds=seconds, rate=100)


def test_ml_superb_lists_tracks_and_exclusions(put, source):
    lists = {"10min_train": [1, 2], "1h_train": [2, 3, 4], "10min_dev": [5, 6], "10min_test": [7]}
    ml_superb_language(put, "commonvoice/org_jpn", "cv_org_jpn", lists, long=(4, 6, 7))
    lists = {"10min_train": [1, 97], "1h_train": [1, 97], "10min_dev": [2], "10min_test": [3]}
    ml_superb_language(put, "fleurs/lit", "fleurs_lit", lists)
    corpus = open_corpus(str(source))
    assert (corpus.name, corpus.official) == ("ml-superb", True)
    assert corpus.clips.select("id", "language", "split", "source", "track").rows() == [
        ("cv_org_jpn_000001", "org_jpn", "train", "commonvoice", "10min"),
        ("cv_org_jpn_000002", "org_jpn", "train", "commonvoice", "10min 1h"),
        ("cv_org_jpn_000003", "org_jpn", "train", "commonvoice", "1h"),
        ("cv_org_jpn_000005", "org_jpn", "dev", "commonvoice", None),
        ("cv_org_jpn_000007", "org_jpn", "test", "commonvoice", None),
        ("fleurs_lit_000097", "lit", "train", "fleurs", "10min 1h"),
        ("fleurs_lit_000002", "lit", "dev", "fleurs", None),
        ("fleurs_lit_000003", "lit", "test_few_shot", "fleurs", None),
    ]
    assert set(corpus.clips["text"]) == {'it\'s [noise]  "text"'}
    assert corpus.excluded == {
        "list lines with no transcript": 8,
        "train utterances over 20 s": 1,
        "dev utterances over 20 s": 1,
        "training utterances of few-shot languages beyond their five": 1,
    }


def test_an_ml_superb_list_with_other_separators_is_named(put, source):
    put("cv/deu/transcript_10min_train.txt", "cv_deu_1,original,three more words\n")
    with pytest.raises(UserError, match=r"train\.txt line 1 is not 'id"):
        open_corpus(str(source))


def test_ml_superb_has_twenty_few_shot_languages_of_five_utterances():
    assert [len(ids) for ids in FEW_SHOT_IDS.values()] == [5] * 20
    assert {"cv_lit_000026", "voxpopuli_lit_001707"} <= FEW_SHOT_IDS["lit"]


def test_no_iso_639_3_code_is_respelled_so_ml_superb_labels_stay_verbatim():
    library_codes = (
        "alb arm baq bur chi cze dut fre geo ger gre ice mac mao may per rum slo tib wel"
    )
    codes = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
    codes = ["org_jpn", *filter(labels.standard, codes)]
    respelled = [code for code, unified in labels.unify(codes).items() if code != unified]
    assert respelled == library_codes.split()


def common_voice_list(put, name, *rows):
    lines = ["\t".join(row) for row in [("client_id", "path", "sentence", "locale"), *rows]]
    put(f"cv-corpus-17/{name}", "\r\n".join(lines))
    put(f"cv-corpus-17/{name.partition('/')[0]}/clips/.keep", "")


def test_common_voice_splits_and_quotes(put, source):
    sentences = ['"Never closed', '"Both," she said, "ends."', "# 1 is no comment"]
    common_voice_list(put, "de/train.tsv", *(("a", f"{len(s)}.mp3", s, "de") for s in sentences))
    common_voice_list(put, "de/validated.tsv", ("z", "unused.mp3", "", "de"))
    common_voice_list(put, "sv-SE/dev.tsv")
    common_voice_list(put, "sv-SE/test.tsv", ("b", "0f" * 64, "Hej"))
    corpus = open_corpus(str(source))
    assert (corpus.name, corpus.official) == ("commonvoice", True)
    assert corpus.clips.select("language", "split", "speaker", "text").rows() == [
        *(("deu", "train", "a", sentence) for sentence in sentences),
        ("sv-SE", "test", "b", "Hej"),
    ]
    assert corpus.clips["path"][3] == f"{source}/cv-corpus-17/sv-SE/clips/{'0f' * 64}.mp3"


@pytest.mark.parametrize(
    ("row", "message"),
    [(("a", "1.mp3", "one\ttwo", "de"), "more cells"), (("a", "1.mp3", "A\nb c", "de"), "no clip")],
)
def test_common_voice_rows_out_of_step_are_refused(put, source, row, message):
    common_voice_list(put, "de/train.tsv", row)
    with pytest.raises(UserError, match=message):
        open_corpus(str(source))


@pytest.mark.parametrize(
    "text",
    [
        'client_id\tpath\tsentence\na\t1.mp3\tsay "hi", then\n',
        '"Client_ID"\t"path"\t"sentence"\n"a"\t"1.mp3"\t"say ""hi"", then"\n',
        'client_id,path,sentence\na,1.mp3,"say ""hi"", then"\n',
    ],
)
def test_common_voice_lists_saved_again_read_the_same(put, source, text):
    put("de/validated.tsv", text)
    clips = open_corpus(str(source)).clips
    assert clips.select("speaker", "language", "text").rows() == [("a", "deu", 'say "hi", then')]


@needs_shared
def test_real_common_voice_list(tmp_path):
    with (FORMATS / "commonvoice/pl/validated.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert any(row["sentence"].startswith('"') for row in rows)
    corpus = open_corpus(str(prepare("commonvoice", str(FORMATS / "commonvoice"), tmp_path / "o")))
    assert corpus.clips.select("speaker", "text", "language", "split").rows() == [
        (row["client_id"], row["sentence"], "pol", None) for row in rows
    ]
    assert not corpus.official


def test_jamendolyrics_words_and_decomposed_file_names(put, source):
    put("JamendoLyrics.csv", "Filepath,Artist,Language\nNüsse.mp3,P,German\nGone.mp3,Q,French")
    stem = unicodedata.normalize("NFD", "Nüsse")
    put(f"mp3/{stem}.mp3", "")
    lyrics = put(f"lyrics/{stem}.txt", "drei, nüsse")
    put(f"lyrics/{stem}.words.txt", "drei,\nnüsse")
    put(f"annotations/words/{stem}.csv", "word_start,word_end,line_end\n1,2,nan\n2,3.5,3.5\n")
    corpus = open_corpus(str(source))
    (song,) = corpus.clips.to_dicts()
    assert (song["language"], song["speaker"], song["lyrics"]) == ("deu", "P", str(lyrics))
    assert Path(song["words"]).read_text() == 'word,start,end\n"drei,",1,2\nnüsse,2,3.5\n'
    assert corpus.excluded == {"songs whose audio is not on disk": 1}

    put(f"lyrics/{stem}.words.txt", "drei")
    with pytest.raises(UserError, match=r"1 words but .* 2 timings"):
        open_corpus(str(source))


@needs_shared
def test_real_jamendolyrics_index(put, source, tmp_path):
    shutil.copytree(FORMATS / "jamendolyrics", source, dirs_exist_ok=True)
    source.chmod(0o755)
    with (source / "JamendoLyrics.csv").open(encoding="utf-8") as file:
        for song in csv.DictReader(file):
            put(f"mp3/{song['Filepath']}", "")
    clips = open_corpus(str(prepare("jamendolyrics", str(source), tmp_path / "out"))).clips
    counts = dict(clips["language"].value_counts().iter_rows())
    assert counts == {"eng": 20, "deu": 20, "spa": 20, "fra": 19}
    words = Path(clips["words"].drop_nulls().item())
    assert words.is_relative_to(tmp_path / "out")
    assert words.read_text().split("\n")[:2] == ["word,start,end", "soy,17.632653061,18.390204082"]
