"""What each ingredient of `best` gains on dev, and on the train and dev of another corpus.

    python benchmarks/ingredients.py MANIFEST OTHER_MANIFEST UPSTREAM OUT [ROW ...]

No test split is read. Each row is one run, and its gain is over the row that it builds on. The
95% intervals resample speakers. Name some rows to run only those.

The table of docs/best.md comes from all rows with whisper-base-trim, and from `linear tuning` with
whisper-tiny-trim. Its dev has 371 clips, and its other corpus 1,664.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from lidbench.bench import run

LDA, BEST = ["head=lda"], ["best"]
ROWS = {
    "linear": (None, []),
    "means": ("linear", [*LDA, "head_options.deviations=false"]),
    "deviations": ("means", LDA),
    "classifier": ("deviations", [*LDA, "own_classifier=true"]),
    "codebook": ("classifier", BEST),
    "copies": ("codebook", [*BEST, "augment=2fold"]),
    "crops": ("codebook", [*BEST, "window.train_seconds=2"]),
    "last-state": ("deviations", [*LDA, "layers=last"]),
    "margin": ("linear", ["aam.margin=0.2"]),
    "mhfa": ("linear", ["head=mhfa", "train.patience=3"]),
    "tuning": ("linear", ["tuning=full"]),
}


def without_tests(manifest: Path, target: Path, split: str | None = None) -> Path:
    rows = pl.read_csv(manifest).filter(pl.col("split").is_in(["train", "dev"]))
    paths = [str(manifest.resolve().parent / path) for path in rows["path"]]
    target.parent.mkdir(parents=True, exist_ok=True)
    rows.with_columns(path=pl.Series(paths), split=pl.lit(split) if split else "split").write_csv(
        target
    )
    return target


def hits(result: dict, split: str) -> pl.DataFrame:
    table = pl.read_parquet(Path(result["run_dir"], "scores", f"{split}.parquet"))
    is_right = (pl.col("predicted") == pl.col("language")).cast(float)
    return table.group_by("speaker").agg(clips=pl.len(), hits=is_right.sum()).sort("speaker")


def cell(result: dict, base: dict | None, split: str) -> str:
    own = hits(result, split)
    accuracy = f"{100 * own['hits'].sum() / own['clips'].sum():.1f}"
    if base is None:
        return f"{accuracy} |"
    gains, clips = (own["hits"] - hits(base, split)["hits"]).to_numpy(), own["clips"].to_numpy()
    draws = np.random.default_rng(0).integers(len(clips), size=(10_000, len(clips)))
    low, high = 100 * np.quantile(gains[draws].sum(1) / clips[draws].sum(1), [0.025, 0.975])
    return f"{accuracy} | {100 * gains.sum() / clips.sum():+.1f} ({low:+.1f} to {high:+.1f})"


def main(manifest: str, other: str, upstream: str, out: str, *names: str) -> None:
    keys = {
        "data": without_tests(Path(manifest), Path(out, "corpus.csv")),
        "test_sets.other": without_tests(Path(other), Path(out, "other.csv"), "test"),
        "upstream": upstream,
        "out": out,
    }
    print("| row | over | dev | gain | other corpus | gain |\n|---|---|---|---|---|---|")
    for name in names or ROWS:
        over, arguments = ROWS[name]
        base, result = over and run(keys, *ROWS[over][1]), run(keys, *arguments)
        cells = [cell(result, base, split) for split in ("dev", "other")]
        print(f"| {name} | {over or ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
