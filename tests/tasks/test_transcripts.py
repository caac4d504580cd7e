"""ML-SUPERB's targets and scorers, against worked examples and jiwer."""

import statistics
import sys
from types import SimpleNamespace

import jiwer
import numpy as np
import polars as pl
import pytest

from lidbench import UserError
from lidbench.tasks.metrics import compute_metrics
from lidbench.tasks.metrics.error_rates import errors
from lidbench.tasks.protocol.transcripts import Target

ASR, LID, JOINT = Target(False, True), Target(True, False), Target(True, True)


@pytest.mark.parametrize(
    ("text", "multilingual", "monolingual"),
    [
        ("it's a well-known fact.", "ITS A WELLKNOWN FACT", "ITS A WELLKNOWN FACT"),
        ("a [x] b [y] c", "A  C", "A X B Y C"),
        ("a [x] (b) [y] c", "A  B  C", "A X B Y C"),
        ("¿qué? «straße»", "¿QUÉ «STRASSE»", "¿QUÉ «STRASSE»"),
        ("\u00e9 e\u0301", "\u00c9 E\u0301", "\u00c9 E\u0301"),  # the recipe composes nothing
    ],
)
def test_normalisation(text, multilingual, monolingual):
    assert ASR.normalise(text) == multilingual
    assert Target(False, True, "eng1").normalise(text) == monolingual


def test_targets_and_reading():
    assert LID.tokens("eng", None) == ["[eng]"]
    assert ASR.tokens("eng", "A B") == ["A", " ", "B"]
    assert JOINT.tokens("eng", "AB") == ["[eng]", " ", "A", "B"]
    assert JOINT.read(["A", " ", "[fra]", " ", "B", "[eng]"]) == ("fra", "A B")
    assert JOINT.read(["A"]) == (None, "A")


def test_phones(monkeypatch):
    mandarin = Target(False, True, "cmn")
    assert mandarin.normalise("你好, 我的中国。") == "n i3 h ao3 uo3 d e zh ong1 g uo2 。"
    assert errors(mandarin, "zh ong1 g uo2", "z ong1 uo2") == (2, 4)
    japanese = Target(False, True, "jpn")
    monkeypatch.setitem(sys.modules, "pyopenjtalk", SimpleNamespace(g2p={"猫": "n e k o"}.get))
    assert japanese.tokens("jpn", japanese.normalise("猫!")) == ["n", "e", "k", "o"]
    monkeypatch.setitem(sys.modules, "pyopenjtalk", None)
    with pytest.raises(UserError, match="pip install pyopenjtalk"):
        japanese.normalise("猫")


@pytest.mark.parametrize(
    ("output", "edits"),
    [
        ("[eng] HELO WORLT", 2),
        ("[fra]  HELLO WORLD ", 0),
        ("[eng]HELLO WORLD", 1),
        ("HELLO WORLD", 1),
        ("[eng] HELLO [eng] WORLD", 1),
        ("[eng] ", 12),
    ],
)
def test_the_joint_cer_counts_the_space_after_the_tag_as_espnet_does(output, edits):
    assert errors(JOINT, "HELLO WORLD", output) == (edits, 12)
    assert errors(ASR, "HELLO WORLD", " HELO WORLT") == (2, 11)


def table_of(rows, target=JOINT):
    """From each clip's language, text and output tokens."""
    records = []
    for language, text, tokens in rows:
        predicted, hypothesis = JOINT.read(tokens)
        edits, length = errors(target, JOINT.normalise(text), "".join(tokens))
        records.append(
            {"language": language, "text": text, "output": "".join(tokens), "too_long": False}
            | {"predicted": predicted, "hypothesis": hypothesis, "reference": JOINT.normalise(text)}
            | {"cer": edits / length, "cer_weight": length}
        )
    return pl.DataFrame(records)


def test_a_worked_example_in_which_all_metrics_differ():
    table = table_of(
        [
            ("eng", "ab cd", ["[eng]", *" AB CD"]),  # 0 of 6
            ("eng", "«ab»", [*"AX", "[eng]"]),  # 4 of 5; in version 2, 1 of 2 and a late tag
            ("eng", "abcd", [*"ABC"]),  # 2 of 5, no tag
            ("cmn", "你 好", ["[cmn]", *"你好"]),  # 2 of 4; in version 2, none
            ("xyz", "a", ["[eng]", *"BBBB"]),
        ]
    )
    found = compute_metrics(table, ["cmn", "eng"])
    assert (found["n"], found["out_of_set"], found["worst_15_cer"]) == (4, 1, None)
    assert found["confusion"]["eng"] == {"eng": 2, "(no tag)": 1}
    expected = {"cer": 8 / 20, "accuracy": 3 / 4, "language_cer": 1 / 8, "language_accuracy": 2 / 3}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_error_rates_match_jiwer(seed):
    rng = np.random.default_rng(seed)

    def sentence(fewest):
        sizes = rng.integers(1, 5, rng.integers(fewest, 5))
        return " ".join("".join(rng.choice(list("ABÉЖ"), size)) for size in sizes)

    rows = [(f"l{number % 20}", sentence(1), sentence(0)) for number in range(90)]
    table, (languages, references, hypotheses) = (
        table_of(rows, ASR),
        map(list, zip(*rows, strict=True)),
    )
    assert compute_metrics(table.drop("predicted"), [])["cer"] == pytest.approx(
        jiwer.cer(references, hypotheses)
    )
    phones = np.sum([errors(Target(False, True, "jpn"), *row[1:]) for row in rows], axis=0)
    assert phones[0] / phones[1] == pytest.approx(jiwer.wer(references, hypotheses))
    each = sorted(
        np.mean([jiwer.cer(r, h) for own, r, h in rows if own == name]) for name in set(languages)
    )
    found = compute_metrics(table.drop("predicted"), [])
    assert [found[name] for name in ("language_cer", "worst_15_cer", "cer_deviation")] == (
        pytest.approx([np.mean(each), np.mean(each[-15:]), statistics.stdev(each)])
    )
