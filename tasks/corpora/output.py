"""Writes prepared corpora without overwriting any file of the user's."""

from pathlib import Path

import xxhash

from ... import UserError
from ..._utils.files import atomic, home, write_json
from ..manifest.corpus import Corpus
from ..manifest.reader import write_manifest
from .common import read_state
from .layouts import MANIFEST_NAMES

FILES_FOLDER = "files"
_MANIFEST = "manifest.csv"
_WRITTEN = (_MANIFEST, "manifest.corpus.json")
_CHECKSUMS_FILE = ".lidbench-prepared.json"


def default_files_folder() -> Path:
    """The folder for audio and annotations written out of corpora that are opened directly."""
    return home().absolute() / "corpora" / FILES_FOLDER


def make_folder(out: Path, source: Path | None = None) -> Path:
    """Make the folder `out`, or refuse if writing there would change `source` or a user's file."""
    out = out.expanduser().absolute()
    if source and (
        out.resolve().is_relative_to(source.resolve())
        or source.resolve().is_relative_to((out / FILES_FOLDER).resolve())
    ):
        raise UserError(
            f"Writing to {out} would change the source {source}. Choose a folder outside it."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the folder {out}: {error.strerror}. Choose another."
        ) from error
    _check_no_user_files(out)
    return out


def write_corpus(corpus: Corpus, out: Path) -> Path:
    _check_no_user_files(out)  # again, since a download can take days
    write_manifest(corpus, out / _MANIFEST)
    write_json(out / _CHECKSUMS_FILE, {name: _fingerprint(out / name) for name in _WRITTEN})
    return out / _MANIFEST


def write_once(folder: Path, content: bytes, suffix: str) -> Path:
    """Store `content` under a name made from it, so that no other file is ever replaced."""
    name = xxhash.xxh3_128_hexdigest(content)
    path = folder / name[:2] / f"{name}{suffix}"
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_bytes(content)
    return path


def _check_no_user_files(out: Path) -> None:
    checksums = read_state(out / _CHECKSUMS_FILE)
    for name in (*MANIFEST_NAMES, *_WRITTEN):
        path = out / name
        if path.exists() and (path.is_dir() or _fingerprint(path) != checksums.get(name)):
            fault = "has been edited" if name in checksums else "was not written by lidbench"
            raise UserError(f"{path} {fault}, so it is kept. Move it, or choose another folder.")


def _fingerprint(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())
