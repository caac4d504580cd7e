import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import toy_rows, write_rows

from lidbench.bench.cli import main


@pytest.fixture
def lidbench(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return call


@pytest.mark.parametrize("arguments", ["--help", "upstream list", "status", "cache info"])
def test_quick_commands_load_no_heavy_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lidbench", *arguments.split()]
    imported = set(
        re.findall(
            r"\| +(\w+)$", subprocess.run(command, capture_output=True, text=True).stderr, re.M
        )
    )
    assert "typer" in imported
    assert not imported & {"torch", "polars", "transformers", "scipy"}


def test_from_a_new_plugin_to_the_leaderboard_and_beyond(lidbench, toy):
    assert "upstream check my-encoder.yaml" in lidbench("upstream", "new", "my-encoder")
    assert len(Path("my_encoder.py").read_text().splitlines()) < 20
    assert lidbench("upstream", "check", "my-encoder.yaml", "--json")["passed"]
    grid = f"data={toy}", "upstream=my-encoder.yaml,fbank"
    assert "pooled" in lidbench("sweep", *grid, "--dry-run")
    printed = lidbench("sweep", *grid)
    assert "my-encoder" in Path(printed.split("Leaderboard: ")[1].strip()).read_text(
        encoding="utf-8"
    )

    status = lidbench("status", "--json")
    assert (status["done"], status["failed"]) == (2, 0)
    assert "2 done" in lidbench("status")
    fbank, own = (cell["run_dir"] for cell in status["cells"])
    assert lidbench("run", grid[0], "upstream=fbank", "--json")["run_dir"] == fbank
    assert re.search(r"test +9 +100\.0", lidbench("run", grid[0], "upstream=fbank"))
    assert "95% interval" in lidbench("compare", own, fbank)
    same = lidbench("compare", own, own, "--json")["test"]
    assert (same["difference"], same["p"]) == (0, 1)
    assert "Completeness error: 0.00%" in lidbench("attribute", own)

    clip = toy.parent / "fra" / "test0.wav"
    assert "from s" in lidbench("attribute", own, "--audio", clip)
    assert lidbench("predict", fbank, clip, "--json")[0]["language"] == "fra"
    assert "0.0 to 0.5 s" in lidbench("predict", fbank, clip, "--timeline", "device=cpu")
    assert len(lidbench("leaderboard", "--json")["rankings"]) == 2

    assert len(lidbench("cache", "info", "--json")["stores"]) == 2
    assert "0 store(s)" in lidbench("cache", "prune", "cache.max_gb=1")
    assert "2 store(s)" in lidbench("cache", "prune")


def test_json_stays_clean_when_a_plugin_prints(lidbench, toy):
    Path("noisy.py").write_text(
        "import torch\nprint('hello')\nclass Noisy(torch.nn.Module):\n"
        "    def forward(self, waves):\n        print('hello')\n"
        "        return [wave.unfold(0, 8, 320)[None] for wave in waves]\n"
    )
    result = lidbench("run", f"data={toy}", "upstream=noisy.py:Noisy", "train.epochs=1", "--json")
    assert {"format", "run_dir", "config", "cost", "metrics"} <= result.keys()


def test_wrong_input_stops_before_any_download(lidbench, tmp_path, monkeypatch):
    monkeypatch.delattr("lidbench.upstreams.sources.hub._download")
    rows = toy_rows(tmp_path)
    (tmp_path / rows[3]["path"]).unlink()
    keys = f"data={write_rows(tmp_path / 'm.csv', rows)}", "upstream=hf:lab/model"
    for command in ("run", "sweep"):
        assert "train.epochs" in lidbench(command, *keys, "train.epocs=1", status=2)
        assert "m.csv line 5" in lidbench(command, *keys, status=2)
    assert "no finished run" in lidbench("predict", tmp_path, tmp_path / "eng", status=2)


@pytest.mark.slow
def test_without_a_network_the_demo_finishes_fbank_and_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "lidbench", "demo", "out=here", "--json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    outcome = json.loads(finished.stdout)
    assert (finished.returncode, "Traceback" in finished.stderr) == (1, False)
    assert [result["upstream"]["name"] for result in outcome["runs"]] == ["fbank"] * 3
    assert Path(outcome["leaderboard"]).is_file()
    assert "Could not fetch openai/whisper-tiny" in outcome["failed"][0]["reason"]


def test_prepare_then_check(lidbench, tmp_path):
    toy_rows(tmp_path / "corpus")
    prepared = lidbench("data", "prepare", "folders", "corpus", "--out", "out", "--json")
    assert (prepared["clips"], prepared["languages"]) == (39, 3)
    assert "carved from train" in lidbench("data", "check", prepared["manifest"])


def test_speed_shows_rows_with_and_without_another_side(lidbench, monkeypatch):
    from lidbench.bench import speed
    from lidbench.bench.speed.timing import row

    compared = row("run", 2.0, "other", 5.0, "s", "How.")
    rows = [compared, compared | {"job": "alone", "beside": None, "other": None, "ratio": None}]
    document = {"upstream": "u", "precision": "fp32", "hardware": "h", "rows": rows}
    monkeypatch.setattr(speed, "measure", lambda: document)
    assert re.search(r"run +other +2.00 s +5.00 s +2.50x\s+alone +2.00 s\s+How.", lidbench("speed"))
