"""How metrics and numbers are written, on the page and in the exports."""

import re

from ...tasks.metrics import metric_named as metric
from ..comparison.board import Entry, Gap, Ranking
from ..record.schema import FusionFacts

# These would end an SVG file, or act on a terminal into which a command is pasted.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def heading(name: str) -> str:
    return metric(name).label + " (%)" * metric(name).in_percent


def number(value: float | None, name: str) -> str:
    """A metric's value without its unit."""
    if value is None:
        return "–"
    return f"{100 * value:.1f}" if metric(name).in_percent else f"{value:.3f}"


def with_unit(value: float | None, name: str) -> str:
    return number(value, name) + "%" * (value is not None and metric(name).in_percent)


def points(gap: Gap, name: str) -> str:
    unit = " points" * metric(name).in_percent
    return f"{number(gap.size, name)} ± {number(gap.margin, name)}{unit}"


def span(interval: tuple[float, float] | None, name: str) -> str:
    if interval is None:
        return "–"
    low, high = (number(end, name).replace("-", "−") for end in interval)
    return f"{low} to {high}" if interval[0] < 0 else f"{low}–{high}"


def rank_range(entry: Entry) -> str:
    best, worst = entry.rank_range
    return str(best) if best == worst else f"{best}–{worst}"


def p_value(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    return f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def parameters(count: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def fusion_cautions(fusion: FusionFacts) -> list[str]:
    """What the dev split could not tell a fusion."""
    cautions, shares_voices = [], fusion["dev_shares_training_voices"]
    if shares_voices:
        cautions.append(
            "Dev shares the training voices, so the weights reward knowing a voice and may not "
            "hold for new ones. Give dev speakers of its own."
        )
    elif shares_voices is None:
        cautions.append("Dev names no speakers, so it may share the training voices.")
    if factor := fusion["withheld_sharpening"]:
        cautions.append(
            f"Dev would have made the scores {factor:.2f} times as sharp, which heard voices "
            "cannot justify. They keep their sharpness."
        )
    if lacking := fusion["dev_lacks"]:
        cautions.append(f"Dev has no clips to calibrate {', '.join(lacking)}.")
    return cautions


def resampling(ranking: Ranking) -> str:
    """What a ranking's intervals cover, and so what they do not."""
    summary = ranking.summary
    if not ranking.entries:
        return "Only baselines were scored on this split."
    if ranking.entries[0].interval is None:
        return "This metric has no value per clip, so it has no interval or test."
    seeds = [len(entry.runs) for entry in ranking.entries]
    text = f"Intervals resample {summary['groups']:,} {summary['unit']}"
    text += " and the seeds." if max(seeds) > 1 else "."
    if summary["too_few"]:
        text += f" With only {summary['too_few']}, results hold for these voices only."
    elif summary["unit"] == "clips":
        text += " No speakers are named, so intervals are too narrow if voices repeat."
    if min(seeds) == 1:
        text += " A row with one seed leaves out the variation between seeds."
    return text
