"""The site's folder: rewrite what changed, and touch nothing that lidbench did not write."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from ... import UserError
from ..._utils.files import atomic

LEDGER_FILE = ".lidbench-site"

_LOCK_FILE = f"{LEDGER_FILE}.lock"
_SUBFOLDERS = ("rows", "figures", "audio")
_NO_STAMP = "-"
_NAME = rf"(?:(?:{'|'.join(_SUBFOLDERS)})/)?[a-z0-9-]+\.[a-z0-9]+"
_LEDGER_LINE = re.compile(rf"^(\w+) (\S+) ({_NAME})$", re.MULTILINE)


class ForeignFileError(UserError):
    """A file that lidbench does not know as its own is in the site's way."""

    def __init__(self, path: Path) -> None:
        self.fault = (
            f"{path} was not written by this version of lidbench, or was changed since, so it is "
            "not replaced."
        )
        super().__init__(
            f"{self.fault} Move it or the whole site away, or choose another folder with --out."
        )


class SiteFolder:
    """Its ledger gives each file's checksum, a stamp of what it was made from, and its name.

    A file is lidbench's only while it has that checksum, whatever the ledger says of its name.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._ledger = path, path / LEDGER_FILE
        listed = self._ledger.read_text("utf-8", "replace") if self._ledger.exists() else ""
        lines = _LEDGER_LINE.findall(listed)
        checksums = {name: _checksum(path / name) for name in {name for *_, name in lines}}
        self._old = {name: (own, stamp) for own, stamp, name in lines if checksums[name] == own}
        self._new: dict[str, tuple[str, str]] = {}

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._old and os.path.lexists(self.path / name):
                raise ForeignFileError(self.path / name)

    def write(self, name: str, make: Callable[[], str | bytes], stamp: str | None = None) -> Path:
        """Call `make` unless the file is there and was made from the same `stamp`."""
        if name in self._new:
            return self.path / name
        if name in self._old and self._old[name][1] == stamp:
            self._new[name] = self._old[name]
            return self.path / name
        self.refuse_foreign([name])
        content = make()
        content = content.encode(errors="replace") if isinstance(content, str) else content
        self._new[name] = xxh3_64_hexdigest(content), stamp or _NO_STAMP
        # Listed first, so that a build which is killed owns the old file and the new one alike.
        with self._ledger.open("a", encoding="utf-8") as ledger:
            ledger.write(f"\n{self._line(name)}")
        with atomic(self.path / name) as scratch:
            scratch.write_bytes(content)
        return self.path / name

    def finish(self) -> None:
        for name in self._old.keys() - self._new.keys():
            (self.path / name).unlink(missing_ok=True)
        with atomic(self._ledger) as scratch:
            scratch.write_text("".join(map(self._line, self._new)))

    def _line(self, name: str) -> str:
        return " ".join([*self._new[name], name]) + "\n"


def _checksum(path: Path) -> str | None:
    is_plain_file = path.is_file() and not path.is_symlink()
    return xxh3_64_hexdigest(path.read_bytes()) if is_plain_file else None


@contextmanager
def site_folder(path: Path) -> Iterator[SiteFolder]:
    """Open the folder for one build; files of earlier builds that it does not renew are deleted."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        for name in (LEDGER_FILE, _LOCK_FILE, *_SUBFOLDERS):
            if (path / name).is_symlink():
                raise UserError(
                    f"{path / name} is a link, through which the site would be written elsewhere. "
                    "Move it, or choose another folder with --out."
                )
        with FileLock(path / _LOCK_FILE):
            folder = SiteFolder(path)
            yield folder
            folder.finish()
    except OSError as error:
        raise UserError(
            f"Cannot write the site to {path} ({error}). Choose another folder with --out."
        ) from error
