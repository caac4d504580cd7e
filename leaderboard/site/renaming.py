"""A user's own names for the rows, columns and lines of a table or a plot."""

from collections.abc import Iterable, Mapping

from ... import UserError
from ..comparison.rows import grouped


class Renaming:
    """Every name passes through it as it is written, so it knows which were there."""

    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        self._names = dict(names or {})
        self._written: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if not name:
            return ""
        return self._written.setdefault(name, self._names.get(name, name))

    def joined(self, parts: Iterable[str]) -> str:
        """A label of several names, which may be renamed as a whole or one by one."""
        parts = list(filter(None, parts))
        whole = ", ".join(parts)
        return self(whole) if whole in self._names else ", ".join(map(self, parts))

    def check(self) -> None:
        """Once all is written: refuse a name that was not there, or that hides a difference."""
        for old, new in self._names.items():
            if old not in self._written:
                raise UserError.listing(
                    f"Cannot rename '{old}', as nothing here goes by it. The names are",
                    sorted(self._written),
                    "Give one of these before the last '=', in quotes if it has spaces.",
                )
            if not new.strip():
                raise UserError(f"The new name of '{old}' is empty. Give it as OLD=NEW.")
        for new, olds in grouped(self._written, self._written.__getitem__).items():
            if olds[1:]:
                raise UserError(
                    f"'{olds[0]}' and '{olds[1]}' would both be named '{new}'. "
                    "Give each a name of its own."
                )
