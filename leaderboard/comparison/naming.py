"""A system's one name: its upstream, and the keys that differ from its task's defaults.

It follows from the run alone, so it stays the same whatever else is on the board.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...tasks.definitions import TASKS, Task, defaults
from ..record.identity import is_upstream_option
from ..record.schema import Result, chooses_on_heard_voices, flat_config
from .paths import file_name

RATES = ("train.lr", "train.upstream_lr")
ALL_STATES = "all"
"""The value of `layers` that stands for each state alone."""
_FIRST = ("upstream_options", "head", "head_options", "backend", "tuning", "layers")
_LAST = ("dev", "select")
# A table's title gives the first two, dev chooses the rates, and the feed changes nothing.
_UNNAMED = ("task", "mono", *RATES, "feed", "name")
_LISTED_UPSTREAMS = 3
_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}


class Name(NamedTuple):
    title: str
    """The upstream, or for a fusion what kind it is."""
    settings: dict[str, str]
    members: Sequence[str] = ()
    """A fusion's, with their settings."""

    def __str__(self) -> str:
        start = f"{self.title}({', '.join(self.members)})" if self.members else self.title
        return " ".join([start, *(f"{key}={value}" for key, value in self.settings.items())])

    def adding(self, settings: Mapping[str, str]) -> "Name":
        return self._replace(settings={**self.settings, **settings})

    def among(self, key: str, values: Collection[str]) -> "Name":
        """With only these values of a key that dev chooses. One value is no selection."""
        listed, settings = _in_order(tuple(values)), dict(self.settings)
        selected = [
            own for own in settings.pop("select", "").split(",") if own != key or listed[1:]
        ]
        if key != "upstream":
            settings[key] = ",".join(listed)
        if any(selected):
            settings["select"] = ",".join(selected)
        title = _abridged(listed) if key == "upstream" else self.title
        return self._replace(
            title=title, settings={k: settings[k] for k in sorted(settings, key=_place)}
        )


def system_name(result: Result) -> Name:
    """Of a run that is no fusion. In a selection, this is the name of the whole selection."""
    settings, title = row_settings(result), upstream_name(result)
    if names := _in_order(selection(result).get("upstream", ())):
        title = _abridged(names)
    for key, values in selection(result).items():
        if is_upstream_option(key):
            settings[key] = _abridged(_in_order(values))
    if "upstream" not in result:
        settings.pop("head", None)
    if _keeps_misleading_dev(result):
        settings["dev"] = "given"
    return Name(title, {key: settings[key] for key in sorted(settings, key=_place)})


def _abridged(names: Sequence[str]) -> str:
    return f"{names[0]}..{names[-1]}" if names[_LISTED_UPSTREAMS:] else ",".join(names)


def system_names(results: Sequence[Result]) -> list[Name]:
    """Each run's own, also if it is one of a selection's candidates."""
    return [system_name(alone(result)) for result in results]


def fusion_name(members: Sequence[str]) -> Name:
    counted = [f"{n} × {name}" if n > 1 else name for name, n in Counter(members).items()]
    return Name("fusion" if members[1:] else "calibrated", {}, counted)


def run_name(result: Result, members: Sequence[Result] = ()) -> Name:
    if not members:
        return system_name(result)
    return fusion_name(sorted(str(system_name(member)) for member in as_fused(members)))


def as_fused(members: Sequence[Result]) -> list[Result]:
    """Candidates that are fused with each other are not chosen among."""
    uses = Counter(str(system_name(member)) for member in members)
    return [alone(member) if uses[str(system_name(member))] > 1 else member for member in members]


def alone(result: Result) -> Result:
    """The run as it would be outside any selection."""
    own = result.copy()
    own["config"] = result["config"] | {"candidates": []}
    return own


def candidates(result: Result) -> dict[str, tuple[str, ...]]:
    """The values in a run's `candidates`, by key and in the order in which they were given.

    An entry is an upstream or `key=value`. A key with one value is a setting of only some
    candidates, such as the epochs of those that are trained by gradient.
    """
    return _by_key(tuple(map(str, _items(result["config"].get("candidates")))))


@lru_cache(maxsize=1 << 10)  # each of a selection's runs lists them all
def _by_key(entries: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    found: dict[str, list[str]] = {}
    for entry in entries:
        key, value = entry.split("=", 1) if re.match(r"[\w.]+=", entry) else ("upstream", entry)
        found.setdefault(key, []).append(file_name(value))
    return {key: tuple(values) for key, values in found.items()}


def selection(result: Result) -> dict[str, tuple[str, ...]]:
    """The keys of `select=`, and the values among which dev chooses."""
    return {
        key: values
        for key, values in candidates(result).items()
        if values[1:] or key == "upstream" or (key, values) == ("layers", (ALL_STATES,))
    }


def row_settings(result: Result) -> dict[str, str]:
    """Those that differ from the defaults. They are the same for all candidates of a selection."""
    listed = {key: ",".join(_in_order(values)) for key, values in candidates(result).items()}
    listed.pop("upstream", None)
    selected = sorted(selection(result), key=lambda key: (key != "upstream", _place(key)))
    return own_settings(result) | listed | ({"select": ",".join(selected)} if selected else {})


def own_settings(result: Result) -> dict[str, str]:
    """Those of this one run that differ from the defaults of its task."""
    usual, config = _defaults(result), flat_config(result["config"])
    # Settings leave out a value such as `window.vocals=false`, which a task's default may not be.
    values = {key: config.get(key) for key in usual.keys() - defaults.COMMON.keys()}
    return {
        key: value_text(value)
        for key, value in (values | result["system"]["settings"]).items()
        if key not in _UNNAMED and value not in (None, usual.get(key))
    }


def _defaults(result: Result) -> dict[str, Any]:
    task, usual = _task(result), dict(defaults.COMMON)
    settings = result["system"]["settings"]
    usual |= defaults.FINETUNING if "tuning" in settings else {}
    usual |= defaults.HEAD_FIRST if "train.head_first" in settings else {}
    usual |= {"train.head_first": False} if "train.warmup_epochs" in settings else {}
    usual |= task.defaults | (task.ctc_defaults if "tokens" in result["data"] else {})
    source, states = (result.get("upstream", {}).get(key) for key in ("source", "states"))
    # As in `Card.stays_unnormed`: MFCC, joined upstreams, and a recogniser's posteriors.
    is_posteriors = str(source).startswith("hf:") and states == 1
    if is_posteriors or re.search(r"builtin:mfcc|^joined:.*\+", str(source)):
        usual["layer_norm"] = False
    return usual


def _task(result: Result) -> Task:
    return TASKS.get(result["task"]["name"]) or Task(result["task"]["name"])


def _keeps_misleading_dev(result: Result) -> bool:
    """Whether it chose on a dev in whose place `dev=auto` would have made speaker folds."""
    data = result["data"]
    if "training" not in result or "folds" in data or result["config"].get("dev") == "auto":
        return False
    if _task(result).is_official_recipe or data["audit"].get("has_official_dev"):
        return False
    sizes = (size for size in _items(data["audit"].get("sizes")) if isinstance(size, dict))
    in_dev = {str(size.get("language")) for size in sizes if size.get("split") == "dev"}
    has_one_voice_each = 0 < data["splits"]["train"]["speakers"] <= len(data["languages"])
    lacks_languages = bool(in_dev) and not in_dev.issuperset(data["languages"])
    return lacks_languages or (chooses_on_heard_voices(data) and not has_one_voice_each)


def marks(folder: Path, result: Result) -> list[str]:
    """What may follow `id=`, from the shortest. It is in the folder's name, if that is ours."""
    found = re.search(r"-([0-9a-f]{12}(-\d+)?)\Z", folder.name)
    ending = found[1] if found else result["id"]
    return [ending[:6], ending, result["id"]]


def upstream_name(result: Result) -> str:
    """A system that has no upstream goes by its head, or by the name that it was imported as."""
    settings = result["system"]["settings"]
    head = settings.get("head", settings.get("name", result["system"]["kind"]))
    return result["upstream"]["name"] if "upstream" in result else setting_text(head)


def setting_text(value: Any) -> str:
    """A value as it is typed after `key=`."""
    if isinstance(value, list):
        return f"[{','.join(map(setting_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def value_text(value: Any) -> str:
    """The same in a name, where 3.0 is 3."""
    return setting_text(value).removesuffix(".0" if isinstance(value, float) else "")


def canonical(text: str) -> frozenset[str]:
    """The same for other letter case, spacing, order within a list, and spellings of a number."""

    def item(word: str) -> str:
        with suppress(ValueError):
            return repr(float(word))
        return _SWITCHES.get(word, word)

    return frozenset(map(item, "".join(text.casefold().split()).split(",")))


def _items(value: Any) -> list[Any]:
    """Of a field that has no type in the schema, and so may be damaged."""
    return value if isinstance(value, list) else []


def _place(key: str) -> tuple[int, str]:
    order = (*_FIRST, None, *_LAST)
    group = key.partition(".")[0]
    return order.index(group if group in order else None), key


@lru_cache(maxsize=1 << 10)
def _in_order(values: tuple[str, ...]) -> list[str]:
    """`step2` comes before `step10`."""

    def natural(text: str) -> list[Any]:
        parts = re.split(r"(\d+(?:\.\d+)?)", text)
        return [float(part) if odd % 2 else part for odd, part in enumerate(parts)]

    return sorted(values, key=natural)
