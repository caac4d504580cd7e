import numpy as np
import pytest
from helpers import toy_rows, write_audio, write_rows

from lidbench import UserError
from lidbench.bench import run
from lidbench.tasks import audio
from lidbench.tasks.protocol.checking import check_corpus
from lidbench.tasks.protocol.task_data import DataSpec, prepare


@pytest.fixture
def rows(tmp_path):
    return toy_rows(tmp_path)


def facts(tmp_path, rows, **spec):
    manifest = write_rows(tmp_path / "m.csv", rows)
    return prepare(DataSpec("lid", str(manifest), **spec), tmp_path / "cache").facts


def checked(tmp_path, rows, **options):
    return check_corpus(str(write_rows(tmp_path / "m.csv", rows)), tmp_path / "cache", **options)


def spoil(tmp_path, row):
    write_audio(tmp_path / row["path"], np.full(99, np.nan), subtype="FLOAT")


def test_what_needs_no_decoding_is_named_before_any(rows, tmp_path, monkeypatch):
    monkeypatch.delattr(audio, "inspect")
    with pytest.raises(UserError, match="no file or folder"):
        facts(tmp_path, rows, test_sets=(("radio", "radio.csv"),))
    with pytest.raises(UserError, match="No row has the split 'train'"):
        facts(tmp_path, [row for row in rows if row["split"] == "test"])
    (tmp_path / rows[0]["path"]).unlink()
    (tmp_path / rows[1]["path"]).write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)no such file.*is empty.*skip_bad_audio=true"):
        facts(tmp_path, rows)


def test_skipped_clips_are_counted_and_change_the_fingerprint(rows, tmp_path):
    whole = facts(tmp_path, rows)
    assert facts(tmp_path, rows, skip_bad_audio=True) == whole
    spoil(tmp_path, rows[-1])
    (tmp_path / rows[0]["path"]).unlink()
    skipped, deleted = facts(tmp_path, rows, skip_bad_audio=True), facts(tmp_path, rows[1:-1])
    assert skipped["excluded"] == {"test clips with bad audio": 1, "train clips with bad audio": 1}
    assert skipped["splits"] == deleted["splits"]
    assert len({each["fingerprint"] for each in (whole, skipped, deleted)}) == 3
    for split in ("train", "test"):  # these decide what is ranked together
        assert skipped["splits"][split]["fingerprint"] != whole["splits"][split]["fingerprint"]


def test_a_lost_language_is_noted_and_a_lost_split_refused(rows, tmp_path):
    tests = [row for row in rows if row["split"] == "test"]
    for row in tests[:3]:
        spoil(tmp_path, row)
    notes = facts(tmp_path, rows, skip_bad_audio=True)["notes"]
    assert notes == ["Bad audio leaves test without deu."]
    for row in tests[3:]:
        spoil(tmp_path, row)
    with pytest.raises(UserError, match=r"No audio of test can be used.*NaN"):
        facts(tmp_path, rows, skip_bad_audio=True)


def test_a_corpus_without_splits_and_a_test_set_can_skip(rows, tmp_path):
    for row in rows:
        del row["split"]
    spoil(tmp_path, rows[0])
    radio = write_rows(tmp_path / "radio.csv", rows[:2])
    spec = {"test_sets": (("radio", str(radio)),), "skip_bad_audio": True}
    found = facts(tmp_path, [rows[0], *rows[2:]], **spec)
    assert found["excluded"] == {"clips with bad audio": 1, "radio clips with bad audio": 1}


def test_a_run_that_skips_is_never_returned_for_one_that_does_not(rows, tmp_path):
    keys = {"data": write_rows(tmp_path / "m.csv", rows), "upstream": "fbank", "train.epochs": 1}
    spoil(tmp_path, rows[-1])
    result = run(keys, skip_bad_audio=True)
    assert result["config"]["skip_bad_audio"] is True
    assert result["metrics"]["test"]["n"] == 8
    assert result["data"]["excluded"] == {"test clips with bad audio": 1}
    with pytest.raises(UserError, match=r"(?s)NaN.*skip_bad_audio=true"):
        run(keys)


def test_the_check_lists_every_bad_file(rows, tmp_path):
    spoil(tmp_path, rows[0])
    rows += [rows[1] | {"path": f"gone{number}.wav"} for number in range(60)]
    with pytest.raises(UserError, match="skip_bad_audio=true") as raised:
        checked(tmp_path, rows)
    assert str(raised.value).count("m.csv line") == 61
    found = checked(tmp_path, rows, skip_bad_audio=True)
    assert len(found["bad_audio"]) == 61
    as_run = facts(tmp_path, rows, skip_bad_audio=True)
    assert all(found[key] == as_run[key] for key in ("splits", "excluded", "audit"))


@pytest.mark.parametrize("kept", [{"split": "test"}, {"language": "eng"}])
def test_the_check_takes_a_corpus_that_cannot_be_trained_on(kept, rows, tmp_path):
    rows = [row | {"source": "radio"} for row in rows if kept.items() <= row.items()]
    found = checked(tmp_path, rows)
    assert sum(split["clips"] for split in found["splits"].values()) == len(rows)
    assert "test_sets" in found["notes"][0]


def test_a_budget_beyond_the_corpus_is_called_the_same_experiment(rows, tmp_path):
    beyond = facts(tmp_path, rows, hours=5)
    assert beyond["fingerprint"] == facts(tmp_path, rows)["fingerprint"]
    assert beyond["notes"][0].startswith("train.hours=5 takes all of train (0.00497 hours)")
    assert not facts(tmp_path, rows, hours=0.002)["notes"]
    assert "less than the 5" in facts(tmp_path, rows, hours=5, minutes=0.05)["notes"][0]
