"""Aligning and transcribing lyrics with a recogniser that is used as it is."""

from dataclasses import replace

from .task import Task

ALIGNMENT = Task(
    "lyrics-alignment",
    # The last three change nothing, but a config.yaml of format 1 states them.
    {"head": "recogniser", "train.epochs": 1, "layer_norm": False, "feed": "live"},
    metrics=("mean_error", "median_error", "within_300ms", "peak_memory_gb"),
    protocol="lidbench.tasks.protocol.songs:prepare_songs",
    domain="singing",
    annotations=("lyrics", "words"),
)
TRANSCRIPTION = replace(
    ALIGNMENT,
    name="lyrics-transcription",
    metrics=("wer", "cer", "peak_memory_gb"),
    annotations=("lyrics",),
)
