"""What a row's page shows of one split beyond its score: where the errors fall."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from markupsafe import Markup

from ...tasks.metrics import metric_named
from ...tasks.metrics.classification import NO_TAG
from ...tasks.metrics.statistics import wilson
from ..comparison.ranking import Entry
from ..comparison.rows import grouped
from ..record import storage
from ..record.breakdowns import ACCURACY, LANGUAGE, Breakdown, Slice, goodness
from ..record.summary import Summary

_MATRIX_LANGUAGES = 24
_NUM_CONFUSIONS = 10
_WEAK_BY, _MIN_WEAK_CLIPS, _MAX_WEAK_SPOTS = 0.1, 3, 5
_OUTSIDE = "(outside)"

Confusions = dict[str, Counter[str]]
"""Clips by true language and answer."""


class Confusion(NamedTuple):
    language: str
    answer: str
    share: float
    """Of the language's clips."""
    clips: int
    """How many the language has."""


class LanguageResult(NamedTuple):
    language: str
    clips: int
    means: dict[str, float]
    precision: float | None
    taken_for: Confusion | None
    """The commonest wrong answer."""


class Matrix(NamedTuple):
    columns: list[str]
    rows: list[tuple[str, list[float]]]
    """A true language and the share of its clips given each column, and then all others if cut."""
    is_cut: bool


@dataclass(frozen=True)
class SplitDetails:
    """All but `summary` and the weak spots that come from it pool the seeds."""

    languages: list[LanguageResult]
    """From the weakest."""
    matrix: Matrix
    confusions: list[Confusion]
    summary: Summary
    weak_spots: list[tuple[str, Slice]]
    more_weak_languages: int

    @property
    def breakdowns(self) -> list[Breakdown]:
        return self.summary["breakdowns"][1:]

    @property
    def pair_cost(self) -> float | None:
        pairs = self.summary["pairs"]
        return fmean(pair["actual"] for pair in pairs) if pairs else None


def split_details(entry: Entry, metrics_of: Callable[[Path], dict[str, Any]]) -> SplitDetails:
    """`metrics_of` reads the `metrics` of a run folder, which the board does not keep."""
    stored = [metrics_of(run.folder)[entry.key.name] for run in entry.runs]
    summaries = [storage.read_summary(r.folder, r.result, entry.key.name)[0] for r in entry.runs]
    counts: Confusions = defaultdict(Counter)
    outside = {NO_TAG: _OUTSIDE} if "classifier" in entry.result else {}
    for metrics in stored:
        for language, answers in metrics.get("confusion", {}).items():
            counts[language].update({outside.get(k) or k: n for k, n in answers.items()})
    confusions = _confusions(counts, len(stored))

    of_languages = (part for s in summaries for b in s["breakdowns"][:1] for part in b["slices"])
    by_language = list(map(_mean_slice, grouped(of_languages, lambda s: s["value"]).values()))
    own_means = _own_means(stored, entry.result["task"]["metrics"])
    languages = _language_results(by_language, own_means, counts, confusions)

    weak = _weak_spots([(LANGUAGE, part) for part in by_language], entry.mean)
    others = [(b["column"], part) for b in summaries[0]["breakdowns"][1:] for part in b["slices"]]
    spots = weak[:_MAX_WEAK_SPOTS] + _weak_spots(others, stored[0].get)[:_MAX_WEAK_SPOTS]
    matrix, more = _matrix(counts, languages), len(weak[_MAX_WEAK_SPOTS:])
    return SplitDetails(languages, matrix, confusions[:_NUM_CONFUSIONS], summaries[0], spots, more)


def heat_cells(shares: list[float], largest: float, exponent: float) -> Markup:
    """A heat table's row, made here as a template is slow at thousands of cells a page.

    An `exponent` below 1 keeps small shares visible.
    """
    return Markup("".join([_heat_cell(share, largest, exponent) for share in shares]))


def _heat_cell(share: float, largest: float, exponent: float) -> str:
    if not share:
        return "<td></td>"
    heat, percent = min(1, abs(share / largest)) ** exponent, round(100 * share)
    kind = ' class="against"' if share < 0 else ' class="hot"' if heat > 0.7 else ""
    return f'<td{kind} style="--heat:{heat:.2f}">{"−" * (percent < 0)}{abs(percent) or "·"}</td>'


def _confusions(counts: Confusions, num_seeds: int) -> list[Confusion]:
    """By the low end of the share's interval, so that a language of one clip does not lead."""
    found = [
        Confusion(language, answer, count / answers.total(), answers.total() // num_seeds)
        for language, answers in counts.items()
        for answer, count in answers.items()
        if answer != language
    ]
    return sorted(found, key=lambda each: (-wilson(each.share, each.clips)[0], each))


def _mean_slice(seeds: Sequence[Slice]) -> Slice:
    first = seeds[0]
    means = {name: fmean(seed["means"][name] for seed in seeds) for name in first["means"]}
    at_best = fmean(seed["at_best"] for seed in seeds)
    return Slice(value=first["value"], clips=first["clips"], means=means, at_best=at_best)


def _own_means(
    stored: Sequence[dict[str, Any]], headline: Iterable[str]
) -> dict[str, dict[str, float]]:
    """For each headline metric that is a mean over languages, such as `language_cer`, its terms."""
    keys = {name: key for name in headline if (key := name.removeprefix("language_")) != name}
    by_seed = [metrics.get("by_language", {}) if keys else {} for metrics in stored]
    return {
        language: {
            name: fmean(seed[language][key] for seed in by_seed)
            for name, key in keys.items()
            if key in own and key != ACCURACY  # the recall beside it says the same
        }
        for language, own in by_seed[0].items()
    }


def _language_results(
    slices: Sequence[Slice],
    own_means: dict[str, dict[str, float]],
    counts: Confusions,
    confusions: Sequence[Confusion],
) -> list[LanguageResult]:
    given: Counter[str] = Counter()
    for answers in counts.values():
        given.update(answers)
    commonest = {each.language: each for each in reversed(confusions)}
    results = []
    for part in slices:
        name = part["value"]
        precision = counts.get(name, Counter())[name] / given[name] if given[name] else None
        means = own_means.get(name, {}) | part["means"]
        results.append(LanguageResult(name, part["clips"], means, precision, commonest.get(name)))
    return sorted(results, key=lambda each: (goodness(*_first(each.means)), each.language))


def _matrix(counts: Confusions, languages: Sequence[LanguageResult]) -> Matrix:
    """All languages, or of many, those with the lowest recall and those they are taken for."""
    names = set(counts).union(*counts.values())
    is_cut = len(names) > _MATRIX_LANGUAGES
    if is_cut:
        weakest = sorted(languages, key=lambda each: each.means[ACCURACY])
        pairs = (each.taken_for[:2] if each.taken_for else each[:1] for each in weakest)
        names = list(dict.fromkeys(name for pair in pairs for name in pair))[:_MATRIX_LANGUAGES]
    columns, rows = sorted(names, key=lambda name: (name in (NO_TAG, _OUTSIDE), name)), []
    for language in columns:
        if answers := counts.get(language):
            total, shown = answers.total(), [answers[name] for name in columns]
            shown += [total - sum(shown)] * is_cut
            rows.append((language, [count / total for count in shown]))
    return Matrix(columns, rows, is_cut)


def _weak_spots(
    slices: Iterable[tuple[str, Slice]], overall: Callable[[str], float | None]
) -> list[tuple[str, Slice]]:
    """Those that stay far behind the whole split even at the better end of their interval.

    A language that is never recognised is one too, however poor the whole is.
    """
    weak = []
    for column, part in slices:
        name, _ = _first(part["means"])
        whole = overall(name) if metric_named(name).in_percent else None
        shortfall = 0 if whole is None else goodness(name, whole - part["at_best"])
        if column == LANGUAGE and part["means"].get(ACCURACY) == 0:
            shortfall, part = math.inf, Slice(**{**part, "means": {ACCURACY: 0.0}})
        if shortfall > _WEAK_BY and part["clips"] >= _MIN_WEAK_CLIPS:
            # Speakers come last: among hundreds, some are weak by chance.
            weak.append(((column == "speaker", -shortfall), (column, part)))
    return [spot for _, spot in sorted(weak, key=lambda each: each[0])]


def _first(means: dict[str, float]) -> tuple[str, float]:
    return next(iter(means.items()))
