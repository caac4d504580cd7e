"""Recognises a corpus's layout and calls its reader, the module of the same name.

A reader has `LAYOUT` (a description for messages), `fits(path)` and `read(path, files)`.
`files` is the folder for whatever it must write out; the source itself is only read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ... import UserError
from ..manifest.corpus import Corpus, Listing, to_corpus
from ..manifest.reader import list_manifest
from ..manifest.roles import Choices

CORPORA = (
    *("slingua", "voxlingua107", "ml-superb", "ml-superb2", "fleurs", "commonvoice"),
    *("jamendolyrics", "kaldi", "lhotse", "folders", "hf", "webdataset"),
)
MANIFEST_NAMES = tuple(f"manifest.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet"))
_HF_PREFIX = "hf:"
_FILE_LAYOUTS = ("lhotse", "hf", "webdataset")
_TOOLKITS = ("kaldi", "lhotse")
# Many corpora are also a folder per language, or keep their archives, so these are tried last.
_LAST_LAYOUTS = ("folders", "webdataset")
# ML-SUPERB 2 is a Hugging Face dataset, told from others by its rows.
_DISTINCT_LAYOUTS = tuple(name for name in CORPORA if name not in ("ml-superb2", *_LAST_LAYOUTS))


@contextmanager
def _permission_errors() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UserError(f"Cannot use {error.filename}: check its permissions.") from error


def recognise(source: str) -> str:
    """One of `CORPORA`, or `manifest`."""
    if source.startswith(_HF_PREFIX):
        return "hf"
    path = existing_path(source)
    if path.is_file():
        return next((name for name in _FILE_LAYOUTS if _fits(name, path)), "manifest")
    if _manifests(path):
        return "manifest"
    fitting = [name for name in _DISTINCT_LAYOUTS if _fits(name, path)]
    if set(fitting) - {"hf", *_TOOLKITS}:  # publishers put a Parquet copy beside their own files
        fitting = [name for name in fitting if name != "hf"]
    if len(fitting) > 1:
        raise UserError(
            f"{source} fits several layouts: {', '.join(fitting)}. Choose one with "
            f"`lidbench data prepare {fitting[0]} SOURCE --out DIR` and use that folder."
        )
    last = (name for name in _LAST_LAYOUTS if _fits(name, path))
    if not (layout := fitting[0] if fitting else next(last, None)):
        raise UserError(
            f"{source} holds no manifest.csv, and its files are in no known layout "
            f"({', '.join(CORPORA)}). Name the corpus's top folder, with its archives unpacked, "
            "or sort the audio into a folder for each language."
        )
    return layout


def check_layout(corpus: str, source: str) -> str:
    """The standard name of the layout `corpus`. Raises if `source` is not in that layout."""
    spellings = {name.replace("-", ""): name for name in CORPORA}
    name = spellings.get(corpus.lower().replace("-", "").replace("_", ""))
    if name is None:
        raise UserError.unknown("corpus", corpus, CORPORA)
    if source.startswith(_HF_PREFIX):
        if name not in ("hf", "ml-superb2"):
            raise UserError(
                f"The {name} reader takes a folder, not {source}. Use `lidbench data prepare hf`."
            )
    elif not _fits(name, existing_path(source)):
        raise UserError(
            f"{source} is not in the {name} layout, which has {_reader(name).LAYOUT}. "
            "Name the folder that holds these."
        )
    return name


@_permission_errors()
def read(name: str, source: str, files: Path, vocal_threshold: float, choices: Choices) -> Corpus:
    return to_corpus(_list(name, source, files, vocal_threshold, choices), name, choices)


def _list(name: str, source: str, files: Path, vocal_threshold: float, choices: Choices) -> Listing:
    if name in ("hf", "ml-superb2"):
        location, configs = _location(source)
        return _reader(name).read(local_path(source) or location, configs, files)
    path = existing_path(source)
    if name == "manifest":
        return list_manifest(path if path.is_file() else _only_manifest(path), choices)
    options = {"slingua": [vocal_threshold], "folders": [choices]}.get(name, [])
    return _reader(name).read(path, files, *options)


def local_path(source: str) -> Path | None:
    """The file or folder that `source` names, if there is one."""
    location = _location(source)[0]
    path = Path(os.path.abspath(os.path.expanduser(location)))  # noqa: PTH100, PTH111 - links stay
    return path if location and path.exists() else None


def existing_path(source: str) -> Path:
    if path := local_path(source):
        return path
    raise UserError(
        f"There is no file or folder '{source}'. Check the path; a dataset on the Hugging Face "
        "Hub is written hf:org/name."
    )


def _location(source: str) -> tuple[str, list[str]]:
    if not source.startswith(_HF_PREFIX):
        return source, []
    location, _, configs = source.removeprefix(_HF_PREFIX).partition(":")
    return location, sorted({config.strip() for config in configs.split(",")} - {""})


def _reader(name: str) -> ModuleType:
    return import_module(f".{name.replace('-', '_')}", __package__)


@_permission_errors()
def _fits(name: str, path: Path) -> bool:
    takes_files = name in (*_FILE_LAYOUTS, "ml-superb2")
    return (takes_files or path.is_dir()) and _reader(name).fits(path)


def _manifests(folder: Path) -> list[str]:
    return [name for name in MANIFEST_NAMES if (folder / name).is_file()]


def _only_manifest(folder: Path) -> Path:
    names = _manifests(folder)
    if len(names) > 1:
        raise UserError(f"{folder} holds {' and '.join(names)}. Name the file to use.")
    return folder / names[0]
