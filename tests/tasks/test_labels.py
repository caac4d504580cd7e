"""Labels and speakers keep their meaning."""

import random

import pytest
from helpers import toy_rows, write_rows

from lidbench import UserError
from lidbench.tasks.manifest import labels
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.protocol.task_data import DataSpec, prepare


def read(tmp_path, **columns):
    cells = zip(*columns.values(), strict=True)
    rows = [
        {"path": f"{n}.wav", **dict(zip(columns, row, strict=True))} for n, row in enumerate(cells)
    ]
    return read_manifest(write_rows(tmp_path / "m.csv", rows))


@pytest.mark.parametrize(
    ("standard", "spellings"),
    [
        ("eng", ["en", "EN", "eng", "English"]),
        ("eng", ["EN", "ENG", "english"]),
        ("deu", ["DE", "ger", "Deutsch", "Deu"]),
        ("gle", ["ga", "Irish"]),
        ("msa", ["msa", "MSA", "Malay"]),
        ("ben", ["bn", "Bengali", "bengali"]),
        ("cmn", ["cmn", "Mandarin"]),
        ("heb", ["he", "iw"]),
        ("pt-BR", ["pt-BR", "pt_br", "por-BR"]),
        ("Scottish", ["Scottish", "Scottish", "scottish"]),
        ("New York", ["New York", "New York", "new\xa0 york"]),
    ],
)
def test_spellings_are_unified(standard, spellings):
    assert set(labels.unify(spellings).values()) == {standard}


@pytest.mark.parametrize(
    "typed",
    ["US IN ID RU MX", "IN ID", "GA Irish", "Mon Mongolian", "MSA Malay", "EGY GLF LAV MSA NOR"],
)
def test_labels_that_may_mean_something_else_stay_as_typed(typed):
    assert list(labels.unify(typed.split()).values()) == typed.split()


@pytest.mark.parametrize(
    "typed",
    [
        "zh,cmn,yue,no,nb,pt,pt-BR,pt-PT,tgl,fil,English RP,en,Spanish,Castilian,Catalan,Valencian",
        "us,in,id,ru,mx",
        "in,id",
        "ga,rp,Irish",
        "UK,Ukrainian,English",
        "BE,Belarusian,AR,Arabic,CA,Catalan",
        "ca,Valencian,gd,Scottish",
        "Ga,Irish,Ewe",
    ],
)
def test_varieties_countries_and_accents_stay_apart(typed):
    assert len(set(labels.unify(typed.split(",")).values())) == len(typed.split(","))


@pytest.mark.parametrize("seed", range(20))
def test_spelling_is_settled_after_one_pass_whatever_the_order(seed):
    pool = [
        "en",
        "EN",
        "English",
        "GA",
        "Irish",
        "gle",
        "IN",
        "ID",
        "id",
        "US",
        "RU",
        "ru",
        "Mon",
        "Mongolian",
        "MSA",
        "Malay",
        "de",
        "x1",
        "Ga",
    ]
    typed = random.Random(seed).sample(pool, 6)
    spelled = labels.unify(typed)
    assert labels.unify(typed[::-1]) == spelled
    classes = set(spelled.values())
    assert len(set(labels.unify(classes).values())) == len(classes)


def test_the_account_says_what_was_joined_and_what_was_not(tmp_path):
    corpus = read(tmp_path, language=["en", "eng", "English", "fr", "GA", "Irish"])
    assert corpus.account[1:] == [
        "Labels joined: English, en and eng as eng.",
        "Labels respelled: fr as fra.",
        "Labels kept apart, as they may mean different things: GA and Irish.",
    ]


@pytest.mark.parametrize(
    "missing",
    [
        r"NA",
        r"N/A",
        r"n/a",
        r"#N/A",
        r"None",
        r"null",
        r"NULL",
        r"NaN",
        r"<NA>",
        r"?",
        r"-",
        r".",
        r"\N",
        r"#REF!",
        r"(blank)",
        r"unknown",
        "NaT",
        "NA.",
        "ＮＡ",
        "<NULL>",
        "#NV",
        "not available",
        "-1",
    ],
)
def test_a_missing_label_stops_and_names_its_line(missing, tmp_path):
    with pytest.raises(UserError, match=r"language is missing:\n  m\.csv line 3"):
        read(tmp_path, language=["eng", missing, "fra"])


def test_na_nan_and_no_are_languages_and_a_test_clip_may_be_unknown(tmp_path):
    splits = ["train", "train", "train", "test"]
    clips = read(tmp_path, language=["na", "nan", "no", "unknown"], split=splits).clips
    assert clips["language"].to_list() == ["nau", "nan", "nor", "unknown"]
    assert read(tmp_path, language=["und"] * 2).clips["language"].to_list() == ["und"] * 2


@pytest.mark.parametrize("missing", ["NA", "nan", "None"])
def test_a_missing_split_is_not_a_splits_name(missing, tmp_path):
    with pytest.raises(UserError, match=r"No split.*\n  m\.csv line 3"):
        read(tmp_path, language=["en", "fr"], split=["train", missing])


def test_a_long_label_is_refused_before_it_is_looked_up(tmp_path):
    (tmp_path / "m.tsv").write_text(f"path\tlanguage\na.wav\t{'a b ' * 75_000}\n")
    with pytest.raises(UserError, match=r"over 200 characters.*\n  m\.tsv line 2\n"):
        read_manifest(tmp_path / "m.tsv")


def test_speakers_match_whatever_their_case_and_spacing(tmp_path):
    same = ["allison_smith", "allison_smith", "Allison_Smith", "Allison\xa0Smith", "ALLISON  SMITH"]
    names = [*same, "AllisonSmith\u200b", "1_23", "12_3", "N/A", "unknown"]
    corpus = read(tmp_path, language=["en"] * 10, speaker=names)
    assert corpus.clips["speaker"].to_list() == [*["allison_smith"] * 6, "1_23", "12_3", None, None]
    assert corpus.notes[0] == "2 of 10 clips name no speaker."


@pytest.mark.parametrize("copied", ["language", "id"])
def test_a_copy_of_another_column_names_no_speakers(copied, tmp_path):
    columns = {"language": ["en", "en", "fr"], "id": ["a", "b", "c"]}
    corpus = read(tmp_path, **columns, speaker=columns[copied])
    assert corpus.clips["speaker"].is_null().all()
    assert corpus.notes == [f"'speaker' only repeats the {copied}, so no speakers are known."]


def test_one_odd_label_in_capitals_unjoins_no_others():
    assert labels.unify(["EN", "FR", "JP"]) == {"EN": "eng", "FR": "fra", "JP": "JP"}
    known = ["eng", "fra", "gle", "ben", "Scottish"]
    found = labels.matches(["ENG", "FR", "XXX", "GA", "Bengali", "scottish"], known)
    assert found == {"ENG": "eng", "FR": "fra", "Bengali": "ben", "scottish": "Scottish"}


def test_a_test_set_meets_the_speakers_and_accents_of_train(tmp_path):
    accents = {"deu": "US", "eng": "ID", "fra": "IN"}
    rows = [row | {"language": accents[row["language"]]} for row in toy_rows(tmp_path)]
    main = write_rows(tmp_path / "m.csv", [row for row in rows if row["split"] != "test"])
    later = [row | {"speaker": "ENG Train 0"} for row in rows if "eng/test" in row["path"]]
    test_sets = (("later", str(write_rows(tmp_path / "later.csv", later))),)
    data = prepare(DataSpec("lid", str(main), test_sets=test_sets), tmp_path / "cache")
    assert set(data.clips.filter(split="later")["language"]) == {"ID"}
    assert data.facts["splits"]["later"]["speakers_seen_in_train"] == 1
