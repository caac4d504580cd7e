"""What is handed to Slurm, and what a job takes from it, with scripts in place of its programs."""

import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import spy

from lidbench import UserError
from lidbench.bench import run, sweep

QUICK = {"upstream": spy("Spectra"), "train.epochs": 1}
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_CPU_BIND": "mask_cpu:0x3"}
SBATCH = """
echo >> count
number=$(/usr/bin/wc -l < count)
/bin/cp "$1" script-$number
export > environment-$number
echo Submitted batch job $number
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program on a PATH that has no other."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def program(name, script=""):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return program


@pytest.fixture
def allocation(monkeypatch):
    for name, value in ALLOCATION.items():
        monkeypatch.setenv(name, value)


def test_jobs_get_the_users_settings_and_none_of_the_current_allocation(
    toy, install, allocation, monkeypatch
):
    install("sbatch", SBATCH)
    install("srun")
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    monkeypatch.setenv("SLURM_CONF", "site.conf")
    sweep(QUICK, data=toy, seed="1,2", launcher="slurm", slurm={"cpus": 3, "gpus": 1})

    _, array, closing = (Path(f"script-{number}").read_text() for number in (1, 2, 3))
    for flag in ("array=0-1%2", "dependency=afterany:1", "gpus-per-node=1", "cpus-per-task=3"):
        assert f"#SBATCH --{flag}\n" in array
    assert "--cpus-per-task=3" in array.partition("\nsrun ")[2]
    assert not any(word in closing for word in ("gpus", "=3", "wckey", "None"))
    environment = Path("environment-2").read_text()
    assert all(name in environment for name in ("SBATCH_ACCOUNT", "SLURM_CONF"))
    assert not any(name in environment for name in ALLOCATION)
    assert os.environ["SLURM_JOB_ID"] == "7"


def test_a_missing_program_and_a_strange_answer_are_explained(toy, install):
    install("sbatch", "echo Choose a project first.")
    with pytest.raises(UserError, match="needs srun"):
        sweep(QUICK, data=toy, launcher="slurm")
    install("srun")
    with pytest.raises(UserError, match="Choose a project first"):
        sweep(QUICK, data=toy, launcher="slurm")


def test_ctrl_c_while_waiting_says_how_to_stop_the_jobs(toy, install, monkeypatch, capsys):
    install("sbatch", SBATCH)
    install("srun")
    answers = [set(), KeyboardInterrupt]
    monkeypatch.setattr("lidbench.bench.execution.slurm.queued_jobs", Mock(side_effect=answers))
    with pytest.raises(KeyboardInterrupt):
        run(QUICK, data=toy, launcher="slurm")
    assert "scancel 1 2" in capsys.readouterr().err


def test_within_a_job_lightning_takes_neither_ranks_nor_another_projects_checkpoint(
    toy, allocation
):
    Path("hpc_ckpt_1.ckpt").write_text("left by another project's requeue")
    assert run(QUICK, data=toy)["metrics"]["test"]["n"] == 9
