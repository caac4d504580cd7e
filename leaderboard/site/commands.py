"""The shell command that repeats a row, with a numbered blank for each place on someone's disk."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ..comparison.board import slug
from ..comparison.naming import setting_text, system_name
from ..comparison.paths import file_name, has_folder, public_name
from ..comparison.ranking import IMPORTED
from ..comparison.rows import Row
from ..record.schema import Result, flat_config

# Not `--trust`, nor `Slurm.setup`.
_KEY = re.compile(r"[a-z][a-z_]*(\.[\w-]+)?|(label_map|columns)\.[^=\n]+")
_OF_TEST_SETS = ("test_sets", "label_map", "columns")
_INPUT_KEYS = {*_OF_TEST_SETS, "data", "speech", "skip_bad_audio", "conditions", "upstream", "seed"}
_SCHEME = re.compile(r"(?:hf:|fairseq:|s3prl:\w+:)(?=/[^+]*\Z)")
_DEMO_ENDING = "/tasks/demo/manifest.csv"
_DEMO = '''"$(python -c 'import lidbench.tasks as t; print(t.DEMO_MANIFEST)')"'''
_LINE_CHARACTERS = 84


@dataclass(frozen=True)
class Command:
    text: str
    blanks: list[str]
    """Such as `PATH_1`. Different places never share one."""


def command(row: Row) -> Command:
    """Repeats the row's first seed. Settings are spelled out, as defaults may change."""
    places, members = _Places(), row.runs[0].members
    if members:
        folder = f"members-{slug(row.result['id'])[:6]}"
        lines = [[*_words(member, places), f"out={folder}"] for member in members]
        lines.append([f"lidbench fuse {folder}/* out=runs"])
    else:
        others = [run.result for run in chain(*row.scored.values())]
        is_attributed = any(run.attribution for run in row.runs)
        words = _words(_with_splits_of(row.result, others), places)
        lines = [words + ["attribute=true"] * is_attributed]
    return Command("\n".join(map(_wrapped, lines)), list(places.blanks.values()))


class _Places:
    def __init__(self) -> None:
        self.blanks: dict[Any, str] = {}

    def blank(self, place: Any) -> str:
        return self.blanks.setdefault(place, f"PATH_{len(self.blanks) + 1}")

    def word(self, key: str, typed: str, named: str | None) -> str:
        """`named` is the value in the system's settings, which give a file without its folder."""
        shown = typed if named is None else named
        if has_folder(f"={typed}") or has_folder(f"={shown}"):
            if typed.replace("\\", "/").endswith(_DEMO_ENDING):
                return f"{shlex.quote(key)}={_DEMO}"
            name = named if named and typed.endswith(f"/{named}") else public_name(typed)
            scheme = "".join(_SCHEME.findall(typed)[:1])
            place = typed.removeprefix(scheme).removesuffix(f"/{name}" if name else "")
            shown = scheme + "/".join(filter(None, [self.blank(place), name and file_name(name)]))
        return shlex.quote(f"{key}={shown}")


def _with_splits_of(result: Result, others: Iterable[Result]) -> Result:
    """A row's test sets and conditions may lie in several folders."""
    config, own = dict(result["config"]), result.copy()
    for other in (other["config"] for other in others if IMPORTED not in other["config"]):
        for key in (*_OF_TEST_SETS, "conditions"):
            mine, theirs = config.get(key), other.get(key)
            if isinstance(theirs, dict) and isinstance(mine, dict | None):
                config[key] = theirs | (mine or {})
            elif isinstance(theirs, list) and isinstance(mine, list | None):
                config[key] = [
                    *(mine or []),
                    *(item for item in theirs if item not in (mine or [])),
                ]
    own["config"] = config
    return own


def _words(result: Result, places: _Places) -> list[str]:
    settings = result["system"]["settings"] | result["system"]["chosen_on_dev"]
    if dev := system_name(result).settings.get("dev"):  # an older run had no such key
        settings["dev"] = dev
    # The rest of a setting's group is given too: a neutral value may override a task's default.
    groups = _INPUT_KEYS | {key.partition(".")[0] for key in settings}
    groups -= set() if "history" in result.get("training", {}) else {"train"}
    start, config = "lidbench run", flat_config(result["config"])
    if result["system"]["kind"] == IMPORTED:
        scores = file_name(str(config.get(IMPORTED, "scores.csv")))
        start = "lidbench import " + shlex.quote(f"{places.blank((result['id'],))}/{scores}")
        groups = groups - {"seed"} | {"train"}
    words = [start]
    for key, value in (config | settings).items():
        is_given = key in settings or (key.partition(".")[0] in groups and value != [])
        if is_given and value is not None and _KEY.fullmatch(key):
            named = setting_text(value) if key in settings else None
            words.append(places.word(key, setting_text(config.get(key, value)), named))
    return words


def _wrapped(words: Sequence[str]) -> str:
    lines = [words[0]]
    for word in words[1:]:
        if len(lines[-1]) + len(word) > _LINE_CHARACTERS:
            lines.append(" ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)
