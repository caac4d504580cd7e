"""How metrics and numbers are written, on the page and in the exports."""

import unicodedata
from collections.abc import Sequence

from markupsafe import Markup, escape

from ..._utils.wording import printable as printable
from ...tasks.metrics import metric_named as metric
from ..comparison.ranking import Gap
from ..record.schema import FusionFacts

NO_NEW_VOICES = "Dev shares the training voices and none can be held out"
UNAUDITED = "It was scored without the training corpus at hand, so what they share is unknown"


def isolated(name: str) -> Markup:
    """A name for a page. One that is written from the right would reorder the text around it."""
    is_from_right = any(unicodedata.bidirectional(letter) in ("R", "AL", "AN") for letter in name)
    return Markup("<bdi>{}</bdi>").format(name) if is_from_right else escape(name)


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


def change(difference: float | None, name: str) -> str:
    """With its sign, unless it rounds to zero."""
    if difference is None:
        return ""
    size = number(abs(difference), name)
    return ("−" if difference < 0 else "+") * (float(size) > 0) + size


def score(value: float) -> str:
    """An overall score."""
    return str(round(value)).replace("-", "−")


def score_span(interval: Sequence[float]) -> str:
    return (" to " if round(interval[0]) < 0 else "–").join(map(score, interval))


def rank_range(ends: Sequence[int]) -> str:
    best, worst = ends
    return str(best) if best == worst else f"{best}–{worst}"


def p_value(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    return f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def parameters(count: float | None) -> str:
    if count is None:
        return "–"
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.0f}"


def macs(count: float | None) -> str:
    """Multiply-accumulates, in billions."""
    if count is None:
        return "–"
    return f"{count / 1e9:,.0f}" if count >= 1e11 else f"{count / 1e9:.{3 if count >= 1e9 else 2}g}"


def clock(seconds: float) -> str:
    """A time within a recording, such as 3:07."""
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def fusion_cautions(fusion: FusionFacts) -> list[str]:
    """What the dev split could not tell a fusion."""
    cautions, shares_voices = [], fusion["dev_shares_training_voices"]
    if fusion.get("has_equal_weights"):
        return [f"{NO_NEW_VOICES}, so nothing is fitted and the weights are equal."]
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
