"""From lists of values to one checked config per cell."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path

from ... import UserError, upstreams
from ...leaderboard.record import LOGISTICS_KEYS
from ...tasks.progress import say
from ...upstreams.registry import anchored, expand
from ..config import Config
from ..resolution import LIST_KEYS, MeaninglessError, check_keys, resolve, spelled
from ..runs.cell import slot_of
from ..settings import Settings, flatten

MAX_CELLS = 10_000
_CORPUS_KEYS = ("data", "speech")


@dataclass
class Grid:
    configs: list[tuple[Config, str]] = field(default_factory=list)
    """Each with a label that shows what varies."""
    left_out: list[dict[str, str]] = field(default_factory=list)
    fusions: list[list[str]] = field(default_factory=list)
    """The slot keys of the members of each score fusion."""


def expand_grid(settings: Settings) -> Grid:
    settings = dict(settings)
    includes, excludes = _take_rules(settings, "include"), _take_rules(settings, "exclude")
    fusions = _take_fusions(settings)
    select = settings.pop("select", None)
    if select is not None and str(select).lower() != "upstream":
        raise UserError.unknown("value of select:", select, ["upstream"])
    # A file whose includes name all the upstreams has no grid beside them.
    bases = [settings] if "upstream" in settings or not includes else []
    grids = [_axes(part) for part in (*bases, *(settings | rule for rule in includes))]
    size = sum(math.prod(map(len, axes.values())) for axes in grids)
    if size > MAX_CELLS:
        raise UserError(f"This sweep has {size:,} cells; the limit is {MAX_CELLS:,}. Split it up.")
    if select:
        chosen_among = grids[: len(bases)] or grids
        names = [name for axes in chosen_among for name in axes.get("upstream", []) if name]
        for axes in chosen_among:
            axes["candidates"] = [list(dict.fromkeys(upstreams.resolve(n).name for n in names))]

    cells = [
        dict(zip(axes, values, strict=True)) for axes in grids for values in product(*axes.values())
    ]
    varying = _varying(cells)
    grid, seen, rules = Grid(), set(), [_rule(rule) for rule in excludes]
    unused = list(rules)
    for cell in cells:
        label = _label(cell, varying)
        try:
            config = resolve(cell)
        except MeaninglessError as error:
            grid.left_out.append({"cell": label, "reason": str(error)})
            continue
        key = slot_of(config, label).key
        matching = [rule for rule in rules if _matches(rule, config, cell)]
        unused = [rule for rule in unused if rule not in matching]
        if matching:
            grid.left_out.append({"cell": label, "reason": "It matches an exclude rule."})
        elif key in seen:
            grid.left_out.append({"cell": label, "reason": "It is the same run as another cell."})
        else:
            seen.add(key)
            grid.configs.append((config, label))
    for rule in unused:
        say(f"The exclude rule {rule} matches no cell.")
    if not grid.configs:
        reasons = [f"{cell['cell']}: {cell['reason']}" for cell in grid.left_out]
        raise UserError.listing("No cell is left to run", reasons, "Change the grid.")
    grid.fusions = [members for rules in fusions for members in _members(grid, rules)]
    return grid


def _take_fusions(settings: Settings) -> list[list[dict[str, list]]]:
    """Each entry under `fuse` is a rule or a list of rules, and takes the cells that match any."""
    entries = settings.pop("fuse", None) or []
    if isinstance(entries, list):
        nested = [entry if isinstance(entry, list) else [entry] for entry in entries]
    else:
        nested = [entries]
    return [list(map(_rule, _take_rules({"fuse": rules}, "fuse"))) for rules in nested]


def _members(grid: Grid, rules: list[dict[str, list]]) -> list[list[str]]:
    """One fusion for each data set and seed."""
    groups = defaultdict(list)
    for config, label in grid.configs:
        if any(_matches(rule, config, {}) for rule in rules):
            clips = (
                config.task,
                config.data,
                config.speech,
                config.train.minutes,
                config.train.hours,
            )
            groups[clips, config.seed].append(slot_of(config, label).key)
    if not groups:
        say(f"The fuse rule {rules} matches no cell.")
    return list(groups.values())


def _take_rules(settings: Settings, name: str) -> list[Settings]:
    """A list of mappings under `name`, or one given as `name.key=value`."""
    listed = settings.pop(name, None) or []
    keys = [key for key in settings if key.startswith(f"{name}.")]
    single = {key.removeprefix(f"{name}."): settings.pop(key) for key in keys}
    if not isinstance(listed, list) or not all(isinstance(rule, dict) and rule for rule in listed):
        raise UserError(f"'{name}' takes a list of settings, such as '- {{upstream: fbank}}'.")
    return [*listed, single] if single else listed


def _axes(settings: Settings) -> dict[str, list]:
    check_keys(settings)
    axes = {
        key: [value] if key in LIST_KEYS else _values(key, value) for key, value in settings.items()
    }
    for key, values in axes.items():
        group = key.partition(".")[0]
        if (
            len(values) > 1
            and group in LOGISTICS_KEYS
            and group not in (*_CORPUS_KEYS, "test_sets")
        ):
            raise UserError(f"{key} changes no result, so it cannot be swept. Give it one value.")
        if not values:
            raise UserError(f"{key} lists no values. Give it at least one.")
    if "upstream" in axes:
        axes["upstream"] = expand(*filter(None, axes["upstream"])) or [None]
    return axes


def _values(key: str, value: str | list | None) -> list:
    if isinstance(value, list):
        return value
    if value is None or "," not in value or Path(value).expanduser().exists():
        return [value]
    is_bracketed = value.startswith("[") and value.endswith("]")
    values: list[str] = []
    for item in filter(None, map(str.strip, (value[1:-1] if is_bracketed else value).split(","))):
        # In `hf:org/name:de,fr` the comma separates the data set's configs.
        continues = key in _CORPUS_KEYS and values and values[-1].count(":") == 2
        if continues and "/" not in item and not Path(item).exists():
            values[-1] += f",{item}"
        else:
            values.append(item)
    return [None if item == "null" else item for item in values]


def _varying(cells: list[Settings]) -> list[str]:
    keys = dict.fromkeys(
        key for cell in cells for key in cell if key not in ("upstream", *LIST_KEYS)
    )
    return [key for key in keys if len({str(cell.get(key)) for cell in cells}) > 1]


def _label(cell: Settings, varying: list[str]) -> str:
    def parts() -> Iterator[str]:
        if cell.get("upstream"):
            yield upstreams.resolve(cell["upstream"]).name
        yield from (f"{key}={cell[key]}" for key in varying if cell.get(key) is not None)

    return " ".join(parts())


def _rule(settings: Settings) -> dict[str, list]:
    check_keys(settings)
    rule = {key: _values(key, value) for key, value in settings.items()}
    return {
        key: [value and spelled(key, value) for value in values] for key, values in rule.items()
    }


def _matches(rule: dict[str, list], config: Config, typed: Settings) -> bool:
    """Whether every key of the rule lists the cell's value, as typed or by default."""
    values = flatten(asdict(config)) | typed

    def is_listed(key: str, listed: list) -> bool:
        if key == "upstream":
            sources = expand(*filter(None, listed))
            own = {config.upstream, config.upstream.rpartition("#")[0]}
            named = upstreams.resolve(config.upstream).name in listed
            return named or any(anchored(name).partition("#")[0] in own for name in sources)
        return _comparable(values.get(key)) in map(_comparable, listed)

    return all(is_listed(key, listed) for key, listed in rule.items())


def _comparable(value: object) -> object:
    with suppress(ValueError):
        return float(str(value))
    return str(value).lower()
