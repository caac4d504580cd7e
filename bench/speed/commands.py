"""Commands that should answer at once."""

from functools import partial
from statistics import median

from .subject import Subject
from .timing import Row, lidbench, seconds_of

_ROUNDS = 3


def time_commands(subject: Subject) -> list[Row]:
    run = subject.cold_run("linear")
    timed = {
        "--help": ["--help"],
        "status": ["status", run.config.out],
        "upstream list": ["upstream", "list"],
        "a finished run again": run.arguments,
    }
    return [
        Row(
            job=job,
            beside=None,
            lidbench=median(seconds_of(partial(lidbench, *arguments)) for _ in range(_ROUNDS)),
            other=None,
            unit="s",
            ratio=None,
            method=f"Commands: whole processes, median of {_ROUNDS}.",
        )
        for job, arguments in timed.items()
    ]
