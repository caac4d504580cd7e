"""Clocks, and the rows that report them."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypedDict, TypeVar

import torch

from ..._utils.errors import RunError

Output = TypeVar("Output")


class Row(TypedDict):
    job: str
    beside: str | None
    lidbench: float
    other: float | None
    unit: str
    ratio: float | None
    """Above 1 where lidbench is ahead."""
    method: str


def row(job: str, ours: float, beside: str, theirs: float, unit: str, method: str) -> Row:
    is_cost = unit in ("s", "GB")
    ratio = theirs / ours if is_cost else ours / theirs
    return Row(
        job=job, beside=beside, lidbench=ours, other=theirs, unit=unit, ratio=ratio, method=method
    )


def seconds_of(function: Callable[[], object]) -> float:
    _wait_for_gpus()
    started = time.perf_counter()
    function()
    _wait_for_gpus()
    return time.perf_counter() - started


def _wait_for_gpus() -> None:
    if torch.cuda.is_initialized():
        for index in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)


def python(*arguments: object) -> str:
    """Run a whole process, as a user would, and give what it printed."""
    command = [sys.executable, "-P", *map(str, arguments)]
    finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        raise RunError("A timed command failed; its message is above.")
    return finished.stdout


def lidbench(*arguments: object) -> str:
    return python("-m", "lidbench", *arguments)


def in_fresh_process(function: Callable[[], Output]) -> Output:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()
