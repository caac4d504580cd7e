"""The site's folder: rewrite what changed, and touch nothing that lidbench did not write."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from .. import UserError
from ..tasks.files import atomic

LEDGER_FILE = ".lidbench-site"

_UNFINISHED = "-"
_LEDGER_LINE = re.compile(r"^(\S+) ((?:[a-z]+/)?[a-z0-9-]+\.[a-z0-9]+)$", re.MULTILINE)


class SiteFolder:
    """Its ledger lists each file that lidbench wrote, with a stamp of what it was made from."""

    def __init__(self, path: Path) -> None:
        self.path, self._ledger = path, path / LEDGER_FILE
        listed = self._ledger.read_text("utf-8", "replace") if self._ledger.exists() else ""
        self._old = {name: stamp for stamp, name in _LEDGER_LINE.findall(listed)}
        self._new: dict[str, str] = {}

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._old and os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path / name} was not written by lidbench, which will not replace it. "
                    "Move it, or choose another folder with --out."
                )

    def write(self, name: str, make: Callable[[], str | bytes], stamp: str | None = None) -> Path:
        """Call `make` unless the file is there and was made from the same `stamp`."""
        path = self.path / name
        if name in self._new:
            return path
        if stamp is None or self._old.get(name) != stamp or not path.is_file():
            self.refuse_foreign([name])
            content = make()
            # Listed first, so that a build which is killed still owns its half-written file.
            with self._ledger.open("a", encoding="utf-8") as ledger:
                ledger.write(f"\n{_UNFINISHED} {name}\n")
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        self._new[name] = stamp or _UNFINISHED
        return path

    def finish(self) -> None:
        for name in self._old.keys() - self._new.keys():
            (self.path / name).unlink(missing_ok=True)
        with atomic(self._ledger) as scratch:
            scratch.write_text("".join(f"{stamp} {name}\n" for name, stamp in self._new.items()))


@contextmanager
def site_folder(path: Path) -> Iterator[SiteFolder]:
    """Open the folder for one build; files of earlier builds that it does not renew are deleted."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / f"{LEDGER_FILE}.lock"):
            folder = SiteFolder(path)
            yield folder
            folder.finish()
    except OSError as error:
        raise UserError(
            f"Cannot write the site to {path} ({error}). Choose another folder with --out."
        ) from error
