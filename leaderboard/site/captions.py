"""What a table or a plot of readings calls them, and says of them."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

from ..comparison.curves import ordered
from ..comparison.naming import Name
from ..comparison.ranking import Ranking
from ..comparison.readings import DEV, UNSET, Reading, shared_title
from ..comparison.rivals import dev_choices
from ..comparison.rows import grouped
from . import wording
from .renaming import Renaming

Spread = Literal["seeds", "interval"]


def shown(value: str) -> str:
    return "unset" if value == UNSET else value


def in_order(readings: Sequence[Reading]) -> list[str]:
    """The key's values: those that have an order, and then the others from the best."""
    by_value = grouped(readings, lambda each: each.stop.value)
    first = readings[0]

    def shortfall(value: str) -> tuple[bool, float]:
        own = [each.value for each in by_value[value] if each.place == first.place]
        return not own, fmean(own or [0]) * (-1 if first.higher_is_better else 1)

    series = [value for own in ordered(by_value) for value in own]
    return list(dict.fromkeys([*series, *sorted(by_value, key=shortfall)]))


def shared_settings(readings: Sequence[Reading]) -> dict[str, str]:
    first = readings[0].system.settings
    return {k: v for k, v in first.items() if all(r.system.settings.get(k) == v for r in readings)}


def system_names(readings: Sequence[Reading], are_rows: bool = False) -> dict[Reading, str]:
    """Without what all have, which the title gives. A table's rows keep their upstream."""
    shared, is_bare = shared_settings(readings), _shared_upstream(readings) and not are_rows

    def own(name: Name) -> str:
        settings = {key: value for key, value in name.settings.items() if key not in shared}
        name = Name("", settings) if is_bare else name._replace(settings=settings)
        return str(name).strip() or "defaults"

    return {each: own(each.system) for each in readings}


def _shared_upstream(readings: Sequence[Reading]) -> str:
    first, *others = {str(each.system._replace(settings={})) for each in readings}
    return "" if others else first


def task_names(readings: Sequence[Reading]) -> dict[str, str]:
    """By title, without what the titles share."""
    titles = list({each.place.task for each in readings})
    shared = shared_title(titles)
    return {title: title.removeprefix(shared).removeprefix(", ") or title for title in titles}


def title(what: str, readings: Sequence[Reading], along: str, rename: Renaming) -> str:
    """`what` is shown `along` something, and all that the readings have in common."""
    task = rename(shared_title([each.place.task for each in readings]))
    splits = {each.place.split for each in readings}
    shared = " ".join(f"{key}={value}" for key, value in shared_settings(readings).items())
    upstream = along and rename(_shared_upstream(readings))
    parts = [what, *[f"of {upstream}"] * bool(upstream)]
    parts += [along] * bool(along) + [f"on {rename(min(splits))}"] * (len(splits) == 1)
    parts += [f"for {task}"] * bool(task)
    return " ".join(parts) + f", with {shared}" * bool(shared)


def spread_sentence(readings: Sequence[Reading], spread: Spread, is_drawn: bool) -> str:
    counts = sorted({len(each.by_seed) for each in readings})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    if spread == "interval" and any(each.interval for each in readings):
        units = sorted({r.ranking.summary["unit"] for r in readings if r.ranking}) or ["voices"]
        over = wording.listed([*units, *[f"{seeds} seeds"] * (counts != [1])])
        where = "The spread drawn is" if is_drawn else "In brackets is"
        return f"{where} the 95% interval over {over}{', with one seed' * (counts == [1])}."
    if counts == [1] or spread == "interval":
        return "One seed each." if counts == [1] else f"Mean of {seeds} seeds."
    alone = "; a score without one has one seed" * (counts[0] == 1)
    return f"Mean ± standard deviation over {seeds} seeds{alone}."


def choice_sentences(groups: Sequence[Sequence[Reading]], key: str | None, mark: str) -> list[str]:
    """Of `rivals.alternatives`, in which `mark` shows dev's choice."""
    among = f"values of {key}" if key else "settings of one front-end"
    sentences, chosen = [], dev_choices(groups)
    if chosen:
        sentences.append(f"{mark} marks dev's choice (lowest loss) among the {among} shown.")
    if len(chosen) < len(groups):
        where = "Where none is marked, no" if chosen else "No"
        sentences.append(f"{where} loss on new voices compares the {among}, so dev cannot choose.")
    if any(each.ranking for own in groups for each in own):
        sentences.append("To take the best of them by these scores would be to choose on test.")
    return sentences


def split_cautions(ranking: Ranking, name: str) -> Iterator[str]:
    """What a test split that goes by this name shares, or may share, with training."""
    if ranking.heard:
        yield f"Training has heard some {ranking.heard} of {name}."
    if ranking.is_unaudited:
        yield f"It is unknown what {name} and the training corpus share."
    if count := ranking.facts.get("repeated_clips"):
        yield f"Training saw the audio of {wording.counted(count, 'clip')} of {name}."


def cautions(readings: Sequence[Reading], rename: Renaming) -> Iterator[str]:
    """What a reader must know of the splits."""

    def said(reading: Reading) -> Iterator[str]:
        if reading.ranking:
            yield from split_cautions(reading.ranking, "{}")
        else:
            has_folds = "folds" in reading.stop.runs[0].result["data"]
            yield "Choices were made on {}" + ", here speaker folds" * has_folds + "."

    pairs = ((sentence, each) for each in readings for sentence in said(each))
    for sentence, own in grouped(pairs, lambda pair: pair[0]).items():
        yield sentence.replace("{}", split_names([each for _, each in own], readings, rename))


def record(reading: Reading) -> dict[str, Any]:
    """Rates are fractions."""
    low, high = reading.interval or (None, None)
    return {
        "title": reading.place.task,
        "name": str(reading.system).strip(),
        "at": reading.stop.value or None,
        "split": reading.ranking.split if reading.ranking else DEV,
        "metric": reading.place.metric,
        "value": reading.value,
        "sd": reading.deviation,
        "low": low,
        "high": high,
        "seeds": len(reading.by_seed),
    }


def split_names(some: Sequence[Reading], of: Sequence[Reading], rename: Renaming) -> str:
    """A split's task is named if another's split goes by the same name and is not meant."""
    meant = dict.fromkeys(each.place[:2] for each in some)
    others = {each.place.split for each in of if each.place[:2] not in meant}
    names = (rename(split) + f" ({task})" * (split in others) for task, split in meant)
    return wording.listed(list(dict.fromkeys(names)))
