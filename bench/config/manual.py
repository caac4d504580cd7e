"""The keys as `run --help`, the docstrings and the manual's tables describe them."""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...tasks.definitions import TASKS
from ...tasks.definitions.task import CTC_RECIPE
from .keys import KEYS
from .schema import Key, Role

_TABLES = {
    "What is fitted": [Role.SETTING, Role.CHOSEN_ON_DEV, Role.INPUT],
    "What it is scored on": [Role.EVALUATION],
    "Where and how it runs": [Role.EXECUTION, Role.LOCAL, Role.PRIVATE],
}
_WRAPPER = textwrap.TextWrapper(100, "  ", " " * 28, break_on_hyphens=False)


def describe_keys() -> str:
    """As plain text, with each key's range and where it applies."""
    lines = []
    for title, roles in _TABLES.items():
        lines.append(f"\n{title}:")
        for key in (key for key in KEYS.values() if key.role in roles):
            default = f" Default: {shown}." if (shown := _default(key)) else ""
            text = f"{key.label:<25} {_meaning(key)}{_limits(key)}{default}"
            plain = re.sub(r"`|\[|\]\(.*?\)", "", text)
            lines.append(_WRAPPER.fill(plain))
    return "\n".join(lines)


def with_tables(page: str) -> str:
    """The manual's page, with the first table under each title written anew."""
    for title, roles in _TABLES.items():
        keys = (key for key in KEYS.values() if key.role in roles)
        rows = "".join(f"| `{key.label}` | {_default(key)} | {_meaning(key)} |\n" for key in keys)
        table = rf"(## {title}\n(?s:.*?)\|---\|\n)(?:\|.*\n)*"
        page = re.sub(table, lambda found, rows=rows: found[1] + rows, page, count=1)
    return page


def _meaning(key: Key) -> str:
    choices = ", ".join(f"`{choice}`" for choice in (*key.choices, *key.form[:1]))
    return f"{key.meaning}. Takes {choices}." if choices else f"{key.meaning}."


def _limits(key: Key) -> str:
    """The manual's tables leave these out, since a refusal states them."""
    values = key.type is not bool and key.allowed
    where = key.needs or key.applies
    sentences = [values and f"Takes {values}", where and f"Applies {where.text}"]
    return "".join(f" {sentence}." for sentence in sentences if sentence)


def _default(key: Key) -> str:
    own = key.shown_default or ("" if callable(key.default) else _value(key.default))
    by_value = defaultdict(list)
    for task in (task for task in TASKS.values() if not task.annotations):
        if (value := task.defaults.get(key.name, key.default)) != key.default:
            by_value[value].append(f"`{task.name}`")
    cases = [
        (value, f"for {', '.join(names)}") for value, names in by_value.items() if not names[2:]
    ]
    cases += [(CTC_RECIPE[key.name], "for CTC")] if key.name in CTC_RECIPE else []
    cases += [(key.unless[1], key.unless[0].text)] if key.unless else []
    is_by_task = any(names[2:] for names in by_value.values())
    others = [f"{_value(value)} {where}" for value, where in cases if value is not None]
    others += ["or the task's"] * is_by_task
    return "; ".join(filter(None, [own, *others]))


def _value(value: Any) -> str:
    if isinstance(value, str):
        return f"`{value}`"
    return "" if value is None else str(value).lower().removesuffix(".0")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
