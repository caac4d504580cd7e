"""A whole run from an empty cache, beside s3prl, which pays for the upstream in every epoch."""

from ..._utils.progress import duration, say
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.task_data import prepare
from ...upstreams.seeding import seeded
from ..training.schedule import schedule_of
from .s3prl_step import BATCH_SIZE, S3prlStep
from .subject import Subject
from .timing import Row, row, seconds_of

_S3PRL_BATCHES = 4


def time_cold_run(subject: Subject, head: str) -> list[Row]:
    run = subject.cold_run(head)
    config, data = run.config, prepare(run.config.data_spec, run.config.cache_dir)
    say("Timing a few of s3prl's batches.")
    batches = subject.sorted_batches(_S3PRL_BATCHES, BATCH_SIZE)
    with seeded(0):
        step = S3prlStep(subject.checkpoint, config, len(data.languages))
        step(batches[0])  # the first call also compiles kernels
        timed_seconds = seconds_of(lambda: [step(batch) for batch in batches])
    timed_samples = sum(len(wave) for batch in batches for wave in batch)

    samples, epochs = data.windows.num_samples, config.train.epochs
    trained = sum(samples[step.rows].sum() for step in schedule_of(data, config).steps(0, epochs))
    scored = samples.sum() - samples[data.rows("train")].sum()
    theirs = float(timed_seconds * (trained + scored) / timed_samples)
    method = (
        "Cold runs: the whole `lidbench run` command with an empty cache on "
        f"{duration(samples.sum() / SAMPLE_RATE)} of audio; an epoch is about one pass over train. "
        f"s3prl's time, with the same head, is scaled from {len(batches)} batches of {BATCH_SIZE} "
        "to the same training audio and one pass over the rest, with no start-up or decoding."
    )
    job = f"cold {epochs}-epoch {head} run"
    return [row(job, run.seconds, "s3prl, length-sorted (scaled)", theirs, "s", method)]
