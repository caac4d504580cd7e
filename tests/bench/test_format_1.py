"""Run folders as lidbench 0.1.0 wrote them from the demo corpus. Later versions must open them.

`linear` is fbank with a linear head; `fused` joins it with a narrow ECAPA-TDNN. Only the folders in
their paths were renamed. Never make them again: a new format gets a fixture of its own.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import DEMO

from lidbench import UserError
from lidbench.bench import run
from lidbench.bench.api.prediction import predict
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.bench.config.settings import LOCAL_KEYS
from lidbench.bench.runs.cell import slot_of
from lidbench.leaderboard.ranking import rows
from lidbench.leaderboard.ranking.compare import compare
from lidbench.leaderboard.record import storage
from lidbench.leaderboard.site.build import build_site

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
LINEAR, FUSED = FIXTURES / "linear", FIXTURES / "fused"
CLIP = DEMO / "audio" / "eng_bb887bb6fb.opus"
BASE = {"data": "corpus.csv", "upstream": "fbank"}


def test_the_leaderboard_gives_the_stored_figures(tmp_path):
    site = build_site([FIXTURES, FUSED / "members"], tmp_path / "site")
    assert not site.skipped
    assert site.rows[0]["fused"]
    ranked = [(row["value"], row["seeds"]) for row in site.rows if row["split"] == "test"]
    assert ranked == [(1, 1), (27 / 28, 1), (25 / 28, 1)]


def test_compare_gives_the_stored_figures():
    found = compare(LINEAR, FUSED)
    assert found["test"]["difference"] == pytest.approx(-1 / 28)
    assert found["test_unseen_voices"]["difference"] == pytest.approx(3 / 46)


@pytest.mark.parametrize("run_dir", [LINEAR, FUSED], ids=lambda path: path.name)
def test_predict_gives_the_stored_scores(run_dir):
    stored = storage.read_scores(run_dir, "test_unseen_voices")[::12]
    paths = [path.replace("/corpora/demo", str(DEMO)) for path in stored["path"]]
    for row, found in zip(stored.iter_rows(named=True), predict(run_dir, paths), strict=True):
        assert found["language"] == row["predicted"]
        for language, probability in found["probabilities"].items():
            assert probability == pytest.approx(np.exp(row[f"logp_{language}"]), abs=0.02)


def test_its_config_finds_the_run_again(tmp_path):
    stored = storage.read_result(LINEAR)
    folder = shutil.copytree(LINEAR, tmp_path / "runs" / f"lid-fbank-linear-{stored['id'][:12]}")
    again = run(folder / "config.yaml", data=DEMO / "manifest.csv")
    assert again == stored | {"run_dir": str(folder)}


def test_a_key_added_since_makes_no_second_row():
    """If this fails, give the new key the default None, or list its default in `rows.UNSAID`."""
    stored = storage.read_result(LINEAR)
    today = asdict(resolve(gather([LINEAR / "config.yaml"], {})))
    assert rows.system_key(stored | {"config": today}) == rows.system_key(stored)


def test_what_goes_without_saying_is_the_default():
    frozen, full = (
        rows.flat_config(asdict(resolve(BASE | keys)))
        for keys in ({}, {"upstream": "hubert-base", "tuning": "full"})
    )
    defaults = full | {key: value for key, value in frozen.items() if value is not None}
    assert resolve(BASE | {"fusion": rows.UNSAID["fusion"]}).fusion is defaults["fusion"] is None
    assert {key: defaults[key] for key in rows.UNSAID} | {"fusion": "append"} == rows.UNSAID


def changed(change):
    folder = Path(shutil.copytree(LINEAR, "runs/changed"))
    result = json.loads((folder / "result.json").read_text())
    change(result)
    (folder / "result.json").write_text(json.dumps(result))
    config = {key: value for key, value in result["config"].items() if key not in LOCAL_KEYS}
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def test_keys_that_one_version_lacks_do_no_harm_while_unset():
    def change(result):
        del result["config"]["test_sets"], result["config"]["align"]
        result["config"] |= {"dropped": None, "later": {"list": []}}
        result["later"] = 1

    folder = changed(change)
    assert predict(folder, CLIP) == predict(LINEAR, CLIP)
    configs = [gather([each / "config.yaml"], {"out": "runs"}) for each in (folder, LINEAR)]
    assert configs[0] == configs[1]
    assert len(build_site([folder, LINEAR], Path("site")).rows) == 2  # one row on two splits


def test_a_set_key_of_another_version_is_ranked_apart_and_not_ignored():
    folder = changed(lambda result: result["config"].update(later=3))
    for use in (lambda: predict(folder, CLIP), lambda: run(folder / "config.yaml")):
        with pytest.raises(UserError, match=r"sets later, which lidbench \S+ does not have"):
            use()
    names = {row["name"] for row in build_site([folder, LINEAR], Path("site")).rows}
    assert names == {"fbank", "fbank later=3"}


def test_a_newer_format_asks_for_an_upgrade():
    folder = changed(lambda result: result.update(format=2, metrics=None))
    for use in (lambda: predict(folder, CLIP), lambda: compare(LINEAR, folder)):
        with pytest.raises(UserError, match=r"format 2.*Upgrade lidbench"):
            use()
    (skipped,) = build_site([folder, LINEAR], Path("site")).skipped
    assert "Upgrade lidbench" in skipped


def test_a_cell_keeps_its_status_file():
    assert slot_of(resolve(BASE | {"data": "/corpus.csv"}), "").key == "3b4c236ee6faaa08"


def test_predict_names_every_bad_file_once_and_no_manifest(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("no audio")
    with pytest.raises(UserError, match=r"(?s)is empty.*cannot be decoded") as raised:
        predict(LINEAR, [tmp_path / "empty.wav", tmp_path / "text.wav"])
    assert str(raised.value).count("empty.wav") == 1 and "manifest's" not in str(raised.value)
