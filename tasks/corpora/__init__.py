"""Corpora in their publishers' layouts, read into the form of a manifest."""

from collections.abc import Sequence
from pathlib import Path

from ... import UserError
from ..manifest.reader import Corpus
from . import layouts, output
from .output import default_files_folder

FETCHABLE = {"fleurs-10min": 10, "fleurs-1h": 60}
"""What `fetch` offers, with the training minutes of each language."""

VOCAL_THRESHOLD = 0.5
"""The singing probability from which a window of Slingua's event metadata counts as vocals."""


def open_corpus(source: str, vocal_threshold: float = VOCAL_THRESHOLD) -> Corpus:
    """Read a manifest, a folder in any supported layout, or `hf:org/name[:config,...]`."""
    return layouts.read(layouts.recognise(source), source, default_files_folder(), vocal_threshold)


def prepare(
    corpus: str,
    source: str,
    out: Path,
    download: bool = False,
    vocal_threshold: float = VOCAL_THRESHOLD,
) -> Path:
    """Write the manifest of `source`, a corpus in one of `layouts.CORPORA`, and return it."""
    name = layouts.check_layout(corpus, source)
    if name != "slingua" and (download or vocal_threshold != VOCAL_THRESHOLD):
        raise UserError(
            f"Downloading and the vocal threshold apply to slingua alone, not to {name}. "
            "Leave these options out."
        )
    out = output.make_folder(out, layouts.local_path(source))
    files = out / output.FILES_FOLDER
    if download:
        from .slingua_download import download_missing

        download_missing(layouts.existing_path(source), files)
    return output.write_corpus(layouts.read(name, source, files, vocal_threshold), out)


def fetch(name: str, languages: Sequence[str] = (), out: Path | None = None) -> Path:
    """Download one of the `FETCHABLE` subsets of FLEURS and return its manifest."""
    from . import fleurs_fetch

    if name not in FETCHABLE:
        raise UserError.unknown("corpus to fetch", name, FETCHABLE)
    configs = fleurs_fetch.configs_of(languages)
    default_folder = default_files_folder().parent / fleurs_fetch.folder_name(name, configs)
    folder = output.make_folder(out or default_folder)
    files = folder / output.FILES_FOLDER if out else default_files_folder()
    return output.write_corpus(fleurs_fetch.fetch(configs, FETCHABLE[name], files), folder)
