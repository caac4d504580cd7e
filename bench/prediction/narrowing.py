"""What a user expects: which languages may be the answer, and how likely each is beforehand."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np

from ... import UserError
from ..._utils.progress import say
from ..._utils.wording import some
from ...tasks.manifest.labels import matches

Languages = str | Iterable[str] | None
Priors = str | Mapping[str, float] | None
_ROUNDING = 0.011  # thirds are typed as 0.33


def expected_shares(names: Sequence[str], languages: Languages, priors: Priors) -> dict[str, float]:
    """The priors of the allowed languages. Those that `priors` leaves out share what is left."""
    given = {}
    for typed, share in _pairs(priors):
        if (name := _known(typed, names)) in given:
            raise UserError(f"The priors name {name} twice. Keep one.")
        given[name] = share
    listed = names if languages is None else [_known(each, names) for each in _items(languages)]
    if not (allowed := [name for name in names if name in {*listed}]):
        raise UserError(f"No language is allowed. Name some of {some(names)}.")
    for name in given.keys() - {*allowed}:
        raise UserError(f"{name} has a prior, but is not among the languages. Add it, or drop it.")
    others, total = [name for name in allowed if name not in given], sum(given.values())
    if others and total > 1 - 1e-9:
        raise UserError(
            f"The priors sum to {total:g}, which leaves nothing for {some(others, 5)}. "
            "Lower them, or allow only their languages with --languages."
        )
    if not others and abs(total - 1) > _ROUNDING:
        raise UserError(f"The priors sum to {total:g}. Make them sum to 1.")
    return {name: given.get(name) or (1 - total) / len(others) for name in allowed}


def log_weights(
    names: Sequence[str], trained: np.ndarray, languages: Languages, priors: Priors
) -> np.ndarray:
    """To add to the log-probabilities of `names`. Given priors replace the `trained` ones."""
    if languages is None and priors is None:
        return np.zeros(len(names))
    shares = expected_shares(names, languages, priors)
    wanted = np.array([math.log(shares[name]) if name in shares else -np.inf for name in names])
    return np.where(np.isfinite(wanted), 0, wanted) if priors is None else wanted - trained


def meant_languages(labels: Set[str], names: Sequence[str]) -> dict[str, str]:
    """The one of `names` that each of a file's labels means, if any does."""
    meant = matches(labels, names) | {name: name for name in names}
    if foreign := sorted(labels - meant.keys()):
        say(f"These labels name no language that the run may answer: {some(foreign)}.")
    return meant


def _items(typed: str | Iterable[str]) -> list[str]:
    return list(filter(None, map(str.strip, typed.split(",") if isinstance(typed, str) else typed)))


def _pairs(priors: Priors) -> list[tuple[str, float]]:
    items = [f"{k}={v}" for k, v in priors.items()] if isinstance(priors, Mapping) else priors
    pairs = []
    for item in _items(items or []):
        name, _, text = item.replace(":", "=").rpartition("=")
        try:
            share = float(text.strip().removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            share = math.nan
        if not (name and 0 < share <= 1):
            raise UserError(f"'{item}' is no prior. Give shares above 0, as in de=0.7,fr=0.2.")
        pairs.append((name.strip(), share))
    return pairs


def _known(typed: str, names: Sequence[str]) -> str:
    if (name := typed if typed in names else matches([typed], names).get(typed)) is None:
        raise UserError.unknown("language for this run:", typed, names)
    return name
