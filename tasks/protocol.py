"""From a corpus and a task to the exact clips and windows of an experiment."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import xxhash

from .. import UserError
from . import labels
from .audit import audit, check_overlaps
from .augmentation import AugmentationSpec
from .corpora import open_corpus
from .definitions import TASKS, Task
from .files import digest
from .index import AUDIO_KEY, index_audio
from .lyrics.songs import annotation_keys
from .manifest import FILE_COLUMNS, refuse
from .splits import complete_splits, subset
from .transcripts import REFERENCE, Target, vocabulary, with_references
from .windows import Cuts, Windows, chunk, cover

MAX_CLASSES = 5000
# The release has 143; its versions differ by a few. A name, or a part of it, is not the release.
_ML_SUPERB_LANGUAGES = 140
MAX_WINDOW_SECONDS = 300
# Slingua labels Mandarin songs `zh`; speech corpora often say `cmn`. Only ULID joins the two.
_SAME_IN_ULID = {"cmn": "zho", "zho": "cmn"}


@dataclass(frozen=True)
class DataSpec:
    """The part of a config that decides the data."""

    task: str
    data: str
    speech: str | None = None
    test_sets: tuple[tuple[str, str], ...] = ()
    minutes: float | None = None
    hours: float | None = None
    train_seconds: float = 20.0
    eval_seconds: float = 20.0
    vocals: bool = False
    augmentation: AugmentationSpec = field(default_factory=AugmentationSpec)
    target: Target | None = None
    """Of a CTC head, which takes clips whole."""


@dataclass(frozen=True, eq=False)
class TaskData:
    windows: Windows
    languages: list[str]
    facts: dict[str, Any]
    """What a result records about its data."""
    target: Target | None = None

    @property
    def clips(self) -> pl.DataFrame:
        return self.windows.clips

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in self.facts["splits"] if split != "train"]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each clip's index into `languages`, or -1 if its language is not trained."""
        index = {language: position for position, language in enumerate(self.languages)}
        return self.clips["language"].replace_strict(index, default=-1).to_numpy().astype(np.int64)

    def rows(self, split: str) -> np.ndarray:
        """The windows of a split; for train, with their augmented copies."""
        return np.flatnonzero((self.clips["split"] == split).to_numpy()[self.windows.clip])


@dataclass
class _Ledger:
    """All that was done to the corpora on the way, for the result."""

    cache_dir: Path
    names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    excluded: Counter[str] = field(default_factory=Counter)
    official_splits: set[str] = field(default_factory=set)
    is_ml_superb: bool = False

    def keep(self, clips: pl.DataFrame, condition: pl.Expr, reason: str) -> pl.DataFrame:
        kept = clips.filter(condition)
        self.excluded[reason] += len(clips) - len(kept)
        return kept

    def transcribed(self, clips: pl.DataFrame, target: Target | None, source: str) -> pl.DataFrame:
        if target is None or not target.has_text:
            return clips
        return with_references(clips, target, source, self.keep)


def prepare(spec: DataSpec, cache_dir: Path) -> TaskData:
    ledger = _Ledger(cache_dir)
    if TASKS[spec.task].annotations:
        return _songs(spec, ledger)
    parts = [_main_corpus(spec, ledger)]
    languages = sorted(parts[0].filter(split="train")["language"].unique())
    if TASKS[spec.task].writes_tag and not 2 <= len(languages) <= MAX_CLASSES:
        raise UserError(
            f"Train has {len(languages):,} language(s), such as '{languages[0]}'; "
            f"it needs between 2 and {MAX_CLASSES:,}. Check the language column of {spec.data}."
        )
    if spec.speech:
        parts.append(_speech_corpus(spec.speech, languages, ledger))
    for split, source in spec.test_sets:
        if any((part["split"] == split).any() for part in parts):
            raise UserError(f"The corpus already has a split '{split}'. Rename test_sets.{split}.")
        test_set = _test_set(split, source, TASKS[spec.task], languages, ledger)
        parts.append(ledger.transcribed(test_set, spec.target, source))
    clips = _in_fixed_order(_budgeted(pl.concat(parts, how="diagonal_relaxed"), spec, ledger))
    if not clips.filter(split="dev")["language"].is_in(languages).any():
        raise UserError("No dev clip is in a trained language. Check the dev rows' labels.")

    findings = audit(clips) | {"overlapping_train": check_overlaps(clips, ledger.official_splits)}
    cuts = _cut(clips, spec, ledger)
    splits = _split_facts(clips)
    if len(splits) == 2:
        ledger.notes.append("There is no test split, so this run is not ranked.")
    clips = clips.drop("_domain", "vocals", strict=False)
    train_cuts = np.stack([cut[cuts[0] < splits["train"]["clips"]] for cut in cuts])
    described = clips.drop("origin", *FILE_COLUMNS, strict=False)
    facts = {
        "name": "+".join(ledger.names),
        "fingerprint": digest([_hash_rows(described), xxhash.xxh3_64_hexdigest(train_cuts.data)]),
        "languages": languages,
        "splits": splits,
        "excluded": dict(+ledger.excluded),
        "notes": list(dict.fromkeys(ledger.notes)),
        "audit": findings,
    }
    if ledger.is_ml_superb:
        facts |= {"is_ml_superb": True, "fingerprint": digest([facts["fingerprint"], "ml-superb"])}
    if spec.target:
        train = clips.filter(split="train")
        references = train.get_column(REFERENCE, default=pl.Series([None] * len(train)))
        facts["tokens"] = vocabulary(map(spec.target.tokens, train["language"], references))
    data = TaskData(Windows.clean(clips, cuts), languages, facts, spec.target)
    return _augmented(data, spec.augmentation, cache_dir) if spec.augmentation.copies else data


def _songs(spec: DataSpec, ledger: _Ledger) -> TaskData:
    """A lyrics task trains nothing, so a corpus without splits is all test."""
    corpus, needed = open_corpus(spec.data), TASKS[spec.task].annotations
    songs = corpus.clips.with_columns(pl.col("split").fill_null("test"))
    songs = ledger.keep(songs, pl.col("split") != "train", "train songs, as nothing is trained")
    for name in needed:
        is_given = pl.col(name).is_not_null() if name in songs.columns else pl.lit(False)
        songs = ledger.keep(songs, is_given, f"songs without {name}")
    if songs.is_empty():
        raise UserError(
            f"{spec.data} has no dev or test row with {' and '.join(needed)}. "
            "Give each song such a column, holding a file's path."
        )
    songs = songs.with_columns(annotation=annotation_keys(songs, needed), _domain=pl.lit("singing"))
    songs = index_audio(songs, ledger.cache_dir)
    splits = {
        split: _one_split_facts(songs.filter(split=split), set(), "annotation")
        for split in ["train", *sorted(set(songs["split"]))]
    }
    songs = songs.drop("_domain", "vocals", strict=False)
    splits["train"]["domain"] = "singing"
    facts = {
        "name": corpus.name,
        "fingerprint": _hash_rows(songs.drop("origin", *FILE_COLUMNS, strict=False)),
        "languages": sorted(set(songs["language"])),
        "splits": splits,
        "excluded": dict(+ledger.excluded) | corpus.excluded,
        "notes": [],
        "audit": {},
    }
    cuts = cover(songs.with_row_index("clip"), spec.eval_seconds)
    return TaskData(Windows.clean(songs, cuts), facts["languages"], facts)


def _augmented(data: TaskData, spec: AugmentationSpec, cache_dir: Path) -> TaskData:
    """The splits' facts stay those of the clean clips, so that runs are ranked together."""
    from .augmentation.copies import Copies  # its filters are slow to import

    copies = Copies(spec, data.clips.filter(split="train"), cache_dir)
    facts = data.facts | {
        "fingerprint": digest([data.facts["fingerprint"], copies.keys]),
        "notes": [*data.facts["notes"], copies.note],
        "augmentation": copies.facts,
    }
    return replace(data, windows=data.windows.with_copies(data.rows("train"), copies), facts=facts)


def _main_corpus(spec: DataSpec, ledger: _Ledger) -> pl.DataFrame:
    task, corpus = TASKS[spec.task], open_corpus(spec.data)
    clips = corpus.clips
    ledger.is_ml_superb = has_tracks(clips) and clips["language"].n_unique() >= _ML_SUPERB_LANGUAGES
    if task.track and has_tracks(clips):
        listed = pl.col("track").str.split(" ").list.contains(task.track).fill_null(False)
        clips = ledger.keep(clips, listed | (pl.col("split") != "train"), "in another track")
    clips = _with_audio_and_splits(ledger.transcribed(clips, spec.target, spec.data), ledger)
    ledger.names.append(corpus.name)
    ledger.excluded.update(corpus.excluded)
    if corpus.official:
        ledger.official_splits.update(clips["split"].unique())
    return clips.with_columns(_domain=pl.lit(task.domain))


def has_tracks(clips: pl.DataFrame) -> bool:
    """Whether `track` holds training lists; in a music corpus it may well hold song titles."""
    lists = "^(10min|1h|10min 1h|1h 10min)$"
    return "track" in clips.columns and clips["track"].cast(pl.String).str.contains(lists).any()


def _in_labels_of(clips: pl.DataFrame, trained: list[str], joins_chinese: bool) -> pl.DataFrame:
    """Spell another corpus's languages as the main corpus does."""
    own = clips["language"].unique().to_list()
    spelled = labels.unify([*trained, *own])
    as_trained = {spelled[name]: name for name in trained}
    if joins_chinese:
        as_trained = {a: b for a, b in _SAME_IN_ULID.items() if b in trained} | as_trained
    renames = {name: as_trained.get(spelled[name], name) for name in own}
    return clips.with_columns(pl.col("language").replace(renames))


def _speech_corpus(source: str, languages: list[str], ledger: _Ledger) -> pl.DataFrame:
    corpus = open_corpus(source)
    clips = _in_labels_of(corpus.clips, languages, joins_chinese=True)
    clips = ledger.keep(clips, pl.col("language").is_in(languages), "speech in an unsung language")
    if clips.is_empty():
        raise UserError(f"{source} has no speech in {', '.join(languages)}. Check its labels.")
    if unspoken := sorted(set(languages) - set(clips["language"].unique())):
        ledger.notes.append(f"There is no speech in {', '.join(unspoken)}.")
    split = pl.col("split")
    clips = _with_audio_and_splits(clips, ledger).with_columns(
        split=pl.when(split.is_in(["train", "dev"])).then(split).otherwise("speech_" + split),
        _domain=pl.lit("speech"),
    )
    ledger.names.append(corpus.name)
    ledger.excluded.update(corpus.excluded)
    if corpus.official:
        ledger.official_splits.update(name for name in clips["split"].unique() if name != "train")
    return clips


def _test_set(
    split: str, source: str, task: Task, languages: list[str], ledger: _Ledger
) -> pl.DataFrame:
    corpus = open_corpus(source)
    is_test = ~pl.col("split").is_in(["train", "dev"]).fill_null(False)
    clips = ledger.keep(corpus.clips, is_test, f"train or dev of {split}")
    if clips.is_empty():
        raise UserError(f"{source} has only train and dev rows. Give test_sets.{split} test clips.")
    ledger.excluded.update(corpus.excluded)
    clips = index_audio(_in_labels_of(clips, languages, task.adds_speech), ledger.cache_dir)
    stated = set(clips.get_column("domain", default=pl.Series(dtype=pl.String)).str.to_lowercase())
    domain = stated.pop() if stated in ({"speech"}, {"singing"}) else task.domain
    return clips.with_columns(split=pl.lit(split), _domain=pl.lit(domain))


def _with_audio_and_splits(clips: pl.DataFrame, ledger: _Ledger) -> pl.DataFrame:
    clips, notes = complete_splits(index_audio(clips, ledger.cache_dir))
    ledger.notes += notes
    return clips


def _budgeted(clips: pl.DataFrame, spec: DataSpec, ledger: _Ledger) -> pl.DataFrame:
    minutes = spec.minutes
    if minutes is None and not has_tracks(clips):
        minutes = TASKS[spec.task].track_minutes
    if minutes is None and spec.hours is None:
        return clips
    train = clips.filter(split="train")
    held = train.group_by("language").agg(minutes=pl.sum("seconds") / 60).sort("language")
    short = [f"{name} ({has:.1f})" for name, has in held.iter_rows() if has < 0.99 * (minutes or 0)]
    if short:
        ledger.notes.append(f"Less than {minutes:g} minutes of training audio: {', '.join(short)}.")
    if (hours := held["minutes"].sum() / 60) < 0.99 * (spec.hours or 0):
        ledger.notes.append(f"Train has {hours:.1f} hours, less than the {spec.hours:g} asked for.")
    kept = subset(train, minutes, spec.hours, may_cut=spec.target is None)
    ledger.excluded["beyond the training budget"] += len(train) - len(kept)
    return pl.concat([kept, clips.filter(pl.col("split") != "train")])


def _in_fixed_order(clips: pl.DataFrame) -> pl.DataFrame:
    """Train in an order set by the audio, so that re-sorting a manifest changes no result."""
    train = clips.filter(split="train").sort(*AUDIO_KEY, "language")
    return pl.concat([train, clips.filter(pl.col("split") != "train")], rechunk=True)


def _cut(clips: pl.DataFrame, spec: DataSpec, ledger: _Ledger) -> Cuts:
    clips = clips.drop("clip", "first", "last", strict=False).with_row_index("clip")
    if spec.target:
        fault = f"CTC takes clips whole, and these last over {MAX_WINDOW_SECONDS} s"
        too_long = clips.filter(pl.col("seconds") > MAX_WINDOW_SECONDS)
        refuse(too_long, fault, "Cut them into utterances with 'start' and 'end'.")
        return cover(clips, MAX_WINDOW_SECONDS)
    train = clips.filter(split="train")
    if spec.vocals:
        from .sung_spans import sung_spans  # the detector's filters are slow to import

        spans, notes = sung_spans(train.filter(_domain="singing"), ledger.cache_dir)
        ledger.notes += notes
        spoken = train.filter(_domain="speech").with_columns(
            first="start_sample", last="end_sample"
        )
        train_cuts = chunk(pl.concat([spans, spoken.select(spans.columns)]), spec.train_seconds)
    else:
        train_cuts = cover(train, spec.train_seconds)
    other_cuts = cover(clips.filter(pl.col("split") != "train"), spec.eval_seconds)
    clip, start, end = map(np.concatenate, zip(train_cuts, other_cuts, strict=True))
    return clip, start, end


def _split_facts(clips: pl.DataFrame) -> dict[str, dict[str, Any]]:
    tables = {split: table for (split,), table in clips.partition_by("split", as_dict=True).items()}
    trained = set(tables["train"]["speaker"].drop_nulls())
    names = ["train", "dev", *sorted(tables.keys() - {"train", "dev"})]
    return {split: _one_split_facts(tables[split], trained, f"^{REFERENCE}$") for split in names}


def _one_split_facts(table: pl.DataFrame, trained: set[str], *columns: str) -> dict[str, Any]:
    speakers = set(table["speaker"].drop_nulls())
    return {
        "fingerprint": _hash_rows(table.select(*AUDIO_KEY, "language", *columns)),
        "clips": len(table),
        "minutes": round(table["seconds"].sum() / 60, 2),
        "speakers": len(speakers),
        "speakers_seen_in_train": len(speakers & trained),
        "domain": table["_domain"].min(),
    }


def _hash_rows(table: pl.DataFrame) -> str:
    """The same for the same cells, whatever the order of rows and columns."""
    cells = [pl.col(name).cast(pl.String).fill_null("") for name in sorted(table.columns)]
    lines = table.select(pl.concat_str(cells, separator="\t").sort().str.join("\n"))
    return xxhash.xxh3_64_hexdigest(lines.item().encode())
