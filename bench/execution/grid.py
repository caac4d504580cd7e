"""From lists of values to one checked config per cell."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ... import UserError, upstreams
from ..._utils.progress import say
from ...upstreams.registry import expand
from ..config.keys import KEYS, Config
from ..config.resolution import MeaninglessError, check_keys, report_unused, resolve
from ..config.settings import Settings
from ..runs.identity import request_key
from .rules import Rule, matches, take_fusions, take_rules, to_rule, values_of

MAX_CELLS = 10_000
_UNLABELLED = {"upstream", *(name for name, key in KEYS.items() if key.type is list)}


@dataclass
class Grid:
    configs: list[tuple[Config, str]] = field(default_factory=list)
    """Each with a label that shows what varies."""
    left_out: list[dict[str, str]] = field(default_factory=list)
    fusions: list[list[str]] = field(default_factory=list)
    """The request keys of the members of each score fusion."""


class _Kept(NamedTuple):
    typed: Settings
    config: Config
    key: str


def expand_grid(settings: Settings) -> Grid:
    settings = dict(settings)
    excludes = list(map(to_rule, take_rules(settings, "exclude")))
    includes, fusions = take_rules(settings, "include"), take_fusions(settings)
    cells = _cells(settings, includes, settings.pop("select", None))
    grid, resolved, varying = Grid(), [], _varying(cells)
    for cell in cells:
        try:
            config = resolve(cell)
            resolved.append((cell, config, _label(cell | {"upstream": config.upstream}, varying)))
        except MeaninglessError as error:
            grid.left_out.append({"cell": _label(cell, varying), "reason": str(error)})
    _share_out_options([config for _, config, _ in resolved])

    kept, seen, unused = [], set(), excludes
    for cell, config, label in resolved:
        if matching := [rule for rule in excludes if matches(rule, config, cell)]:
            unused = [rule for rule in unused if rule not in matching]
            grid.left_out.append({"cell": label, "reason": "It matches an exclude rule."})
            continue
        kept.append(_Kept(cell, config, request_key(config, label)))
        if kept[-1].key in seen:
            grid.left_out.append({"cell": label, "reason": "It is the same run as another cell."})
        else:
            seen.add(kept[-1].key)
            grid.configs.append((config, label))
    report_unused([config for _, config, _ in resolved])
    for rule in unused:
        say(f"The exclude rule {rule} matches no cell.")
    if not grid.configs:
        reasons = [f"{cell['cell']}: {cell['reason']}" for cell in grid.left_out]
        raise UserError.listing("No cell is left to run", reasons, "Change the grid.")
    grid.fusions = [members for rules in fusions for members in _members(kept, rules, settings)]
    return grid


def _cells(settings: Settings, includes: list[Settings], select: str | None) -> list[Settings]:
    if select is not None and str(select).lower() != "upstream":
        raise UserError.unknown("value of select:", select, ["upstream"])
    # A file whose includes name all the upstreams has no grid beside them.
    bases = [settings] if "upstream" in settings or not includes else []
    for key in () if bases else sorted(settings.keys() & set().union(*includes)):
        say(f"{key} does not apply to the entries under include that set their own.")
    grids = [_axes(part) for part in (*bases, *(settings | rule for rule in includes))]
    size = sum(math.prod(map(len, axes.values())) for axes in grids)
    if size > MAX_CELLS:
        raise UserError(f"This sweep has {size:,} cells; the limit is {MAX_CELLS:,}. Split it up.")
    if select:
        chosen_among = grids[: len(bases)] or grids
        names = [name for axes in chosen_among for name in axes.get("upstream", []) if name]
        for axes in chosen_among:
            axes["candidates"] = [list(dict.fromkeys(upstreams.resolve(n).name for n in names))]
    return [
        dict(zip(axes, values, strict=True)) for axes in grids for values in product(*axes.values())
    ]


def _share_out_options(configs: list[Config]) -> None:
    """A head option goes to the heads that take it. One that none takes stays, to be refused."""
    if not any(config.head_options for config in configs):
        return
    heads = {config.head: config.head_spec for config in configs}
    taken = {head: set(spec.option_defaults()) for head, spec in heads.items()}
    for config in configs:
        others = set().union(*taken.values()) - taken[config.head]
        config.head_options = {k: v for k, v in config.head_options.items() if k not in others}


def _members(kept: list[_Kept], rules: list[Rule], settings: Settings) -> list[list[str]]:
    """One fusion for each value of the grid's axes, but for upstream, head and the rules' keys."""
    across = {"upstream", "head", *(key for rule in rules for key in rule)}
    axes = [key for key in settings if key not in across and len(values_of(key, settings[key])) > 1]
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for typed, config, key in kept:
        if any(matches(rule, config, typed) for rule in rules):
            groups[str([config.task, config.seed, *map(typed.get, axes)])][key] = None
    if (size := min(map(len, groups.values()), default=0)) < 2:
        say(f"The fuse rule {rules} matches {'one cell, which is calibrated' if size else 'none'}.")
    return list(map(list, dict.fromkeys(map(tuple, groups.values()))))


def _axes(settings: Settings) -> dict[str, list]:
    keys = check_keys(settings)
    axes = {
        key: [value] if keys[key].type is list else values_of(key, value)
        for key, value in settings.items()
    }
    for key, values in axes.items():
        if len(values) > 1 and not keys[key].role.can_be_swept:
            raise UserError(f"{key} changes no result, so it cannot be swept. Give it one value.")
        if not values:
            raise UserError(f"{key} lists no values. Give it at least one.")
    if "upstream" in axes:
        axes["upstream"] = expand(*filter(None, axes["upstream"])) or [None]
    return axes


def _varying(cells: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for cell in cells for key in cell if key not in _UNLABELLED)
    return [key for key in keys if len({str(cell.get(key)) for cell in cells}) > 1]


def _label(cell: Settings, varying: list[str]) -> str:
    def parts() -> Iterator[str]:
        if cell.get("upstream"):
            yield upstreams.resolve(cell["upstream"]).name
        yield from (f"{key}={cell[key]}" for key in varying if cell.get(key) is not None)

    return " ".join(parts()) or str(cell.get("head"))
