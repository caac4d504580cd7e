"""Benchmark speech front-ends on language identification."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

__version__ = "0.2.0"


class UserError(Exception):
    """The user's input is wrong. The message names the item, the fault and the next step."""

    @classmethod
    def unknown(cls, kind: str, name: object, choices: Iterable[str]) -> "UserError":
        """Refuse a name, offering the nearest valid ones, or all if none is near."""
        valid = sorted(choices)
        if nearest := get_close_matches(str(name).lower(), valid, n=3, cutoff=0.6):
            return cls(f"Unknown {kind} '{name}'. Did you mean: {', '.join(nearest)}?")
        return cls(f"Unknown {kind} '{name}'. Choose from: {', '.join(valid)}.")

    @classmethod
    def listing(cls, fault: str, items: Sequence[str], next_step: str) -> "UserError":
        """Report many items with one fault at once, so that one edit fixes them all."""
        lines = [f"  {item}" for item in items[:50]]
        if len(items) > len(lines):
            lines.append(f"  ... and {len(items) - len(lines):,} more")
        return cls("\n".join([f"{fault}:", *lines, next_step]))
