"""Recognising a source, and what `prepare` may and may not write."""

import subprocess
import sys

import polars as pl
import pytest

from lidbench import UserError
from lidbench.tasks.corpora import open_corpus, prepare


@pytest.fixture
def languages(put, source):
    put("de/a.wav")
    put("fr/b.wav")
    return str(source)


def test_a_manifest_opens_by_file_or_folder_and_outranks_the_layout(languages, put, source):
    file = put("manifest.jsonl", '{"path": "de/a.wav", "language": "it"}\n')
    pl.DataFrame({"path": ["de/a.wav"], "language": ["it"]}).write_parquet(source / "m.parquet")
    for opened in (file, source, source / "m.parquet"):
        assert open_corpus(str(opened)).clips["language"].to_list() == ["ita"]
    put("manifest.csv", "")
    with pytest.raises(UserError, match=r"manifest\.csv and manifest\.jsonl"):
        open_corpus(languages)


def test_no_layout_or_several_give_a_message(put, source, tmp_path):
    for missing in ("nowhere", ""):
        with pytest.raises(UserError, match="no file or folder"):
            open_corpus(missing)
    put("clips/a.wav")
    with pytest.raises(UserError, match="no known layout"):
        open_corpus(str(source))
    put("wav.scp", "a clips/a.wav\n")
    put("utt2lang", "a de\n")
    put("JamendoLyrics.csv", "")
    with pytest.raises(UserError, match="several layouts: jamendolyrics, kaldi"):
        open_corpus(str(source))
    assert len(open_corpus(str(prepare("Kaldi", str(source), tmp_path / "out"))).clips) == 1


def test_a_prepared_corpus_equals_the_opened_one_and_can_be_prepared_again(
    languages, put, tmp_path
):
    prepare("folders", languages, tmp_path / "out")
    put("it/c.wav")
    prepared = open_corpus(str(prepare("folders", languages, tmp_path / "out").parent))
    assert prepared.clips.drop("origin").equals(open_corpus(languages).clips.drop("origin"))
    assert (prepared.name, len(prepared.clips)) == ("corpus", 3)


@pytest.mark.parametrize("name", ["manifest.csv", "manifest.corpus.json", "manifest.tsv"])
@pytest.mark.parametrize("prepared_before", [False, True])
def test_a_users_file_is_never_replaced(languages, tmp_path, name, prepared_before):
    out = tmp_path / "out"
    out.mkdir()
    if prepared_before:
        prepare("folders", languages, out)
    (out / name).write_text("mine")
    with pytest.raises(UserError, match="so it is kept"):
        prepare("folders", languages, out)
    assert (out / name).read_text() == "mine"


def test_nothing_is_written_into_the_source(languages, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    before = sorted(source.rglob("*"))
    for out in (source, source / "prepared", tmp_path / "link" / "prepared"):
        with pytest.raises(UserError, match="would change the source"):
            prepare("folders", languages, out)
    assert sorted(source.rglob("*")) == before


def test_wrong_requests_are_named(languages, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(UserError, match="Did you mean: voxlingua107"):
        prepare("voxlingua", languages, out)
    with pytest.raises(UserError, match=r"not in the kaldi layout, which has wav\.scp"):
        prepare("kaldi", languages, out)
    with pytest.raises(UserError, match="takes a folder"):
        prepare("common_voice", "hf:org/name", out)
    with pytest.raises(UserError, match="slingua alone"):
        prepare("folders", languages, out, download=True)
    out.write_text("a file")
    with pytest.raises(UserError, match="Cannot make the folder"):
        prepare("folders", languages, out)


def test_opening_a_folder_imports_nothing_heavy(languages):
    script = (
        "import sys; from lidbench.tasks.corpora import open_corpus; open_corpus(sys.argv[1]);"
        "print({'datasets', 'torch', 'yt_dlp'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, languages], text=True) == "set()\n"
    )
