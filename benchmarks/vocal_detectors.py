"""Compare vocal detectors with the word timings of a manifest's train and dev songs.

    python benchmarks/vocal_detectors.py MANIFEST

The manifest's `words` column names a table of `start` and `end` seconds for each song.
Needs `pip install silero-vad`; 6.3 was measured, with OMP_NUM_THREADS=1.

The figures below are for eight accompanied songs, 25.4 minutes, in English, French and Spanish:
five from JamendoLyrics MultiLang and three from UltraStar Deluxe.

    detector                          precision   recall   balanced accuracy   worst song
    everything is vocal                   0.626    1.000               0.500        0.500
    Silero VAD at 0.5                     0.957    0.592               0.774        0.583
    Silero VAD at 0.2                     0.852    0.793               0.781        0.447
    Silero VAD at 0.05                    0.786    0.906               0.746        0.451
    Silero VAD at 0.02                    0.782    0.930               0.748        0.486
    Silero VAD, smoothed and tuned        0.914    0.694               0.792        0.499
    energy                                0.867    0.601               0.724        0.655
    vocal-band energy                     0.832    0.766               0.754        0.587
    repetition removed                    0.830    0.700               0.730        0.494
    two-stage harmonic/percussive         0.840    0.857               0.792        0.604
    pitch glide                           0.881    0.856               0.832        0.662
    the same as shipped, not held out     0.901    0.871               0.856        0.733

A 10 ms frame is sung inside a word, or in a pause under 0.5 s between two words. Frames are pooled
over songs, and "worst song" is the lowest balanced accuracy of any one. Counting every pause as
unsung (`BREATH_SECONDS = 0`) lowers pitch glide to 0.754, harmonic/percussive to 0.739 and the best
Silero row to 0.729.

From "smoothed and tuned" to "pitch glide", each song is scored with the threshold and level scaling
that were best on the other seven. The cue and its window lengths were picked on the same songs, and
eight songs cannot settle a difference of a few points.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.ndimage import median_filter, uniform_filter1d
from silero_vad import get_speech_timestamps, load_silero_vad

from lidbench import UserError
from lidbench.tasks import audio, vocals
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.manifest.tables import read_table
from lidbench.tasks.vocals import FRAMES_PER_SECOND

Spans = Iterable[tuple[float, float]]
BREATH_SECONDS = 0.5
LEVEL_EXPONENTS = (0, 0.125, 0.25, 0.5)
THRESHOLD_QUANTILES = np.linspace(0.02, 0.98, 97)


def to_frames(spans: Spans, num_frames: int) -> np.ndarray:
    frames = np.zeros(num_frames, bool)
    for start, end in spans:
        frames[round(start * FRAMES_PER_SECOND) : round(end * FRAMES_PER_SECOND)] = True
    return frames


def count_frames(wave: np.ndarray) -> int:
    return len(wave) * FRAMES_PER_SECOND // audio.SAMPLE_RATE


def sung_spans(words: Path) -> Spans:
    """Each word, with the pause after it if that is only a breath."""
    table = read_table(words, lambda cells: {"start", "end"} <= set(cells))
    start, end = table.select(pl.col("start", "end").cast(float)).sort("start").to_numpy().T
    following = np.append(start[1:], np.inf)
    end = np.where(following - end < BREATH_SECONDS, np.maximum(end, following), end)
    return zip(start, end, strict=True)


def per_frame(values: Any, wave: np.ndarray) -> np.ndarray:
    """Evenly spaced values on the frame grid, averaged over a second like the pitch glide."""
    positions = np.linspace(0, len(values) - 1, count_frames(wave))
    return uniform_filter1d(np.interp(positions, range(len(values)), values), FRAMES_PER_SECOND)


def log_levels(amplitudes: Any, wave: np.ndarray) -> list[np.ndarray]:
    """A level as it is, and relative to the song's loud parts."""
    level = per_frame(np.log(amplitudes + 1e-5), wave)
    return [level, level - np.percentile(level, 90)]


def stft(wave: torch.Tensor, size: int, hop: int) -> torch.Tensor:
    return torch.stft(wave, size, hop, window=torch.hann_window(size), return_complex=True)


def energy(wave: np.ndarray) -> list[np.ndarray]:
    blocks = wave[: len(wave) // 320 * 320].reshape(-1, 320)
    return log_levels(np.linalg.norm(blocks, axis=1), wave)


def band_energy(wave: np.ndarray) -> list[np.ndarray]:
    band = stft(torch.from_numpy(wave), 512, 256)[8:128].abs()
    return log_levels(np.linalg.norm(band.numpy(), axis=0), wave)


def steady_and_sudden(magnitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return median_filter(magnitudes, (1, 7)), median_filter(magnitudes, (9, 1))


def harmonic_percussive(wave: np.ndarray) -> list[np.ndarray]:
    """A voice looks percussive through a long window and harmonic through a short one."""
    spectra = stft(torch.from_numpy(wave), 2048, 512)
    steady, sudden = steady_and_sudden(spectra[:640].abs().numpy())
    spectra[:640] *= torch.from_numpy(sudden**2 / (sudden**2 + steady**2 + 1e-12))
    moving = torch.istft(spectra, 2048, 512, window=torch.hann_window(2048))
    steady, sudden = steady_and_sudden(stft(moving, 512, 256)[8:128].abs().numpy())
    return log_levels((steady - sudden).clip(0).sum(axis=0), wave)


def repetition(wave: np.ndarray) -> list[np.ndarray]:
    """What is left of each spectrum after removing the median of its nine closest repeats."""
    spectra = stft(torch.from_numpy(wave), 1024, 1024)[16:256].abs().T
    shapes = torch.nn.functional.normalize(spectra.sqrt())
    distant = (shapes @ shapes.T).triu(30)
    repeats = spectra[(distant + distant.T).topk(9).indices].median(dim=1).values
    return log_levels((spectra - repeats).relu().sum(dim=1).numpy(), wave)


def silero_scores(model: Any, wave: np.ndarray) -> list[np.ndarray]:
    speech = model.audio_forward(torch.from_numpy(wave)[None], audio.SAMPLE_RATE)[0].numpy()
    return [per_frame(speech, wave), *log_levels(speech, wave)]


def silero_spans(model: Any, threshold: float, wave: np.ndarray) -> Spans:
    spans = get_speech_timestamps(torch.from_numpy(wave), model, threshold)
    return [(span["start"] / audio.SAMPLE_RATE, span["end"] / audio.SAMPLE_RATE) for span in spans]


def pitch_glide(wave: np.ndarray) -> list[np.ndarray]:
    glide, level = vocals.glide_and_level(wave)
    return [glide * level**exponent for exponent in LEVEL_EXPONENTS]


def outcomes(spans: Spans, truth: np.ndarray) -> np.ndarray:
    """Frames rightly rejected, wrongly accepted, missed and found."""
    return np.bincount(2 * truth + to_frames(spans, len(truth)), minlength=4)


def rates(counts: np.ndarray) -> tuple[Any, Any, Any]:
    """Precision, recall and balanced accuracy, from outcomes on the last axis."""
    rejected, accepted, missed, found = np.moveaxis(counts, -1, 0)
    recall = found / (found + missed)
    specificity = rejected / (rejected + accepted)
    return found / np.maximum(found + accepted, 1), recall, (recall + specificity) / 2


def tune(scores: list[list[np.ndarray]], truths: list[np.ndarray]) -> tuple[int, float]:
    """The variant of a score, and its threshold, with the best balanced accuracy."""
    settings = [
        (variant, float(threshold))
        for variant, songs in enumerate(zip(*scores, strict=True))
        for threshold in np.quantile(np.concatenate(songs), THRESHOLD_QUANTILES)
    ]
    counts = [
        [
            outcomes(vocals.to_spans(song[variant] > threshold), truth)
            for song, truth in zip(scores, truths, strict=True)
        ]
        for variant, threshold in settings
    ]
    return settings[rates(np.sum(counts, axis=1))[2].argmax()]


def leave_one_out(scores: list[list[np.ndarray]], truths: list[np.ndarray]) -> list[Spans]:
    spans: list[Spans] = []
    for held, song in enumerate(scores):
        others = [number for number in range(len(scores)) if number != held]
        variant, threshold = tune([scores[n] for n in others], [truths[n] for n in others])
        spans.append(vocals.to_spans(song[variant] > threshold))
    return spans


def main(manifest: Path) -> None:
    songs = read_manifest(manifest).clips.filter(pl.col("split").is_in(["train", "dev"]))
    if "words" not in songs.columns or len(songs := songs.drop_nulls("words")) < 2:
        raise UserError(f"{manifest} needs two train or dev songs with a 'words' file. Add them.")
    waves = [audio.read(path) for path in songs["path"]]
    truths = [
        to_frames(sung_spans(Path(words)), count_frames(wave))
        for words, wave in zip(songs["words"], waves, strict=True)
    ]
    audio_seconds = sum(map(len, waves)) / audio.SAMPLE_RATE
    print(f"{len(songs)} songs, {audio_seconds / 60:.1f} minutes\n")
    print("| detector | precision | recall | balanced accuracy | worst song |")
    print("|---|---|---|---|---|")

    def report(name: str, detect: Callable[[np.ndarray], Any], tuned: bool = False) -> None:
        found = [detect(wave) for wave in waves]
        spans = leave_one_out(found, truths) if tuned else found
        counts = np.array([outcomes(*song) for song in zip(spans, truths, strict=True)])
        figures = (f"{rate:.3f}" for rate in (*rates(counts.sum(axis=0)), rates(counts)[2].min()))
        print(f"| {name} | {' | '.join(figures)} |")

    silero = load_silero_vad()
    report("everything is vocal", lambda wave: [(0, len(wave) / audio.SAMPLE_RATE)])
    for threshold in (0.5, 0.2, 0.05, 0.02):
        report(f"Silero VAD at {threshold}", partial(silero_spans, silero, threshold))
    report("Silero VAD, smoothed and tuned", partial(silero_scores, silero), tuned=True)
    report("energy", energy, tuned=True)
    report("vocal-band energy", band_energy, tuned=True)
    report("repetition removed", repetition, tuned=True)
    report("two-stage harmonic/percussive", harmonic_percussive, tuned=True)
    report("pitch glide", pitch_glide, tuned=True)
    report(f"`{vocals.DETECTOR}` as shipped (not held out)", vocals.detect_vocals)
    variant, threshold = tune([pitch_glide(wave) for wave in waves], truths)
    print(f"\nBest on all songs: exponent {LEVEL_EXPONENTS[variant]}, threshold {threshold:.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_grad_enabled(False)
    try:
        main(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(str(error))
