"""Short names that tell a ranking's rows apart."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..record.schema import Result, flat_config
from .paths import file_name
from .rows import grouped, setting_text, upstream_name
from .runs import Run

_FOLLOWS = {
    **dict.fromkeys(["train.epochs", "train.batch_size", "train.lora_rank"], "tuning"),
    "layer_norm": "upstream",
}
"""Keys whose default follows another. They are named only where that other does not tell them."""
_SHORTENED_GROUPS = ("head_options", "augmentation")


class Name(NamedTuple):
    title: str
    """The upstream, or for a fusion what kind it is."""
    settings: dict[str, str]
    members: Sequence[str] = ()
    """A fusion's, with their settings."""

    def __str__(self) -> str:
        start = f"{self.title}({', '.join(self.members)})" if self.members else self.title
        return " ".join([start, *(f"{key}={value}" for key, value in self.settings.items())])


def fusion_name(members: Sequence[str]) -> Name:
    counted = [f"{n} × {name}" if n > 1 else name for name, n in Counter(members).items()]
    return Name("fusion" if members[1:] else "calibrated", {}, counted)


def row_names(runs: Mapping[str, Run]) -> list[Name]:
    """From a run of each row, by the row's id."""
    parts = iter(system_names([result for run in runs.values() for result in run.systems]))
    names = []
    for run in runs.values():
        own = [next(parts) for _ in run.systems]
        names.append(fusion_name(list(map(str, own))) if run.members else own[0])
    # Two checkpoints, or two plugins in different folders, may still go by one name.
    uses = Counter(map(str, names))
    return [
        name._replace(settings=name.settings | {"id": row_id[:6]}) if uses[str(name)] > 1 else name
        for row_id, name in zip(runs, names, strict=True)
    ]


def system_names(results: Sequence[Result]) -> list[Name]:
    """Each run's upstream, and the settings that it does not share with all the others."""
    texts = list(map(_texts, results))
    keys = {key for text in texts for key in text}
    # A run may have been given a value that is no setting of its own, as it changes nothing there.
    configs = [flat_config(result["config"]) for result in results]
    values = {
        key: {t.get(key) or setting_text(c.get(key)) for t, c in zip(texts, configs, strict=True)}
        for key in keys
    }
    cases = {(k, t.get(cause), t[k]) for t in texts for k, cause in _FOLLOWS.items() if k in t}
    variety = Counter((key, cause) for key, cause, _ in cases)
    short = _short_keys(keys)

    def tells(key: str, text: dict[str, str]) -> bool:
        if key in _FOLLOWS:
            return variety[key, text.get(_FOLLOWS[key])] > 1
        is_title = key == "upstream" or (key, text[key]) == ("head", text["upstream"])
        return not is_title and len(values[key]) > 1

    return [
        Name(text["upstream"], {short[key]: text[key] for key in text if tells(key, text)})
        for text in texts
    ]


def _texts(result: Result) -> dict[str, str]:
    named = result["system"]["settings"] | {"upstream": upstream_name(result)}
    if candidates := result["config"].get("candidates"):
        named["candidates"] = list(map(file_name, candidates))
    return {key: setting_text(value) for key, value in named.items()}


def _short_keys(keys: set[str]) -> dict[str, str]:
    """`head_options.gaussians` is `gaussians`, unless that could be taken for another key."""

    def last_part(key: str) -> str:
        group, _, name = key.partition(".")
        return name if group in _SHORTENED_GROUPS else key

    alike = grouped(keys | {"seed", "id"}, last_part)
    return {key: key if len(alike[last_part(key)]) > 1 else last_part(key) for key in keys}
