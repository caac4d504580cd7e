"""The figures of docs/alignment.md.

python benchmarks/alignment.py MANIFEST                 accuracy by split and language
python benchmarks/alignment.py MANIFEST --minutes 60    speed and memory on songs joined end to end

With wav2vec2-base-960h and no separation. All costs were chosen on the train and dev songs.

    songs                       mean error   median error   within 0.3 s
    English, 3 train and dev        0.44 s         0.09 s           0.77
    English, 7 test                 0.21 s         0.05 s           0.89
    English, all 10                 0.28 s         0.06 s           0.85
      by one plain Viterbi pass     0.67 s                          0.84
    Others, 5 train and dev         0.27 s         0.04 s           0.85
    Others, 3 test                  1.88 s         0.07 s           0.76
    Others, all 8                   0.88 s         0.05 s           0.82
      by one plain Viterbi pass     1.44 s                          0.70

One Spanish test song has a mean error of 4.1 s. Of the English words, 73% are anchors. The gain
comes from the priors, the vocal activity and the biased decoding: with correct lyrics,
`align.segment=false` is as accurate. In the 60-minute recording, of 4,880 words, the mean error is
1.6 s and 80% are within 0.3 s.

Of 50 foreign words put into each train and dev song, decoding left out a quarter, and the mean
error of the other words rose to 3.6 s. Lyrics are refused unless they score 0.14 a letter better in
their order than in reverse. These songs reach 0.20 to 3.13 with their own lyrics, and at most 0.11
with another song's.
"""

import argparse
import itertools
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
import psutil
import soundfile
import torch

from lidbench._utils.files import home, read_text
from lidbench._utils.memory import watched_memory
from lidbench.bench.alignment.acoustic import Clip
from lidbench.bench.alignment.aligner import Aligner
from lidbench.bench.api.alignment import DEFAULT_UPSTREAM
from lidbench.bench.config.keys import Align
from lidbench.bench.systems.lyrics import open_aligner, score_alignment
from lidbench.tasks import audio
from lidbench.tasks.audio.index import index_audio
from lidbench.tasks.lyrics.songs import read_onsets
from lidbench.tasks.lyrics.text import parse_lyrics, read_lyrics
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.metrics.lyrics import onset_scores


def accuracy(aligner: Aligner, songs: pl.DataFrame) -> None:
    scores = pl.DataFrame([score_alignment(aligner, song) for song in songs.iter_rows(named=True)])
    scores = scores.with_columns(english=songs["language"] == "eng", test=songs["split"] == "test")
    means = pl.col("mean_error", "median_error", "within_300ms", "fits").mean().round(3)
    for keys in (["english", "test"], ["english"]):
        print(scores.group_by(keys).agg(pl.len(), means).sort(keys))


def long_recording(aligner: Aligner, songs: list[dict[str, Any]], minutes: float) -> None:
    with TemporaryDirectory() as folder:
        path, texts, reference = Path(folder, "long.flac"), [], []
        with soundfile.SoundFile(path, "w", audio.SAMPLE_RATE, 1) as file:
            for song in itertools.cycle(songs):
                if (seconds := file.frames / audio.SAMPLE_RATE) >= 60 * minutes:
                    break
                onsets = read_onsets(Path(song["words"]), read_lyrics(Path(song["lyrics"])))
                reference += [seconds + onset for onset in onsets.seconds]
                texts.append(read_text(Path(song["lyrics"])))
                file.write(audio.read(song["path"]).clip(-1, 1))
            clip = Clip(path, 0, file.frames)
        loaded_bytes, started = psutil.Process().memory_info().rss, time.perf_counter()
        with watched_memory() as peak_bytes:
            words = aligner.align(clip, parse_lyrics("\n".join(texts)), None).words
        speed = clip.seconds / (time.perf_counter() - started)
    print(f"{clip.seconds / 60:.1f} min, {len(words):,} words: {speed:.1f} times real time")
    print(f"{(peak_bytes() - loaded_bytes) / 1e6:.0f} MB beyond the loaded model")
    print(onset_scores(reference, [word["start"] for word in words]))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--upstream", default=DEFAULT_UPSTREAM)
    options = parser.parse_args()
    songs = index_audio(read_manifest(options.manifest).clips, home())
    aligner = open_aligner(Align(), options.upstream, "auto", torch.device("cpu"), trust=False)
    if options.minutes:
        long_recording(aligner, songs.to_dicts(), options.minutes)
    else:
        accuracy(aligner, songs)


if __name__ == "__main__":
    main()
