"""A fixed subset of FLEURS: the first minutes of each of its archives on the Hub."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ... import UserError
from ..._utils.files import atomic, digest, read_text, write_json
from ..._utils.progress import progress, say
from ..manifest import labels
from ..manifest.reader import Corpus
from . import fleurs
from .common import Row, assemble, length_seconds

_REPOSITORY = "google/fleurs"
REVISION = "70bb2e84b976b7e960aa89f1c648e09c59f894dd"
_CONFUSABLE_PAIRS = ("cs_cz", "sk_sk", "da_dk", "nb_no", "es_419", "pt_br", "hi_in", "ur_pk")
DEFAULT_CONFIGS = sorted([*_CONFUSABLE_PAIRS, "id_id", "ms_my", "en_us", "cmn_hans_cn"])
EVALUATION_MINUTES = {"dev": 5, "test": 10}


def configs_of(languages: Sequence[str]) -> list[str]:
    """FLEURS's names for languages given as `de`, `deu`, `German` or `de_de`."""
    known = {
        labels.standard(spelling): config
        for config in fleurs.CONFIGS
        for spelling in (config, fleurs.language_of(config))
    }
    known |= {"zho": "cmn_hans_cn", "nor": "nb_no", "tgl": "fil_ph"}
    configs = set()
    for language in filter(None, map(str.strip, languages)):
        code = labels.standard(language)
        if code is None or code not in known:
            raise UserError.unknown("FLEURS language", language, fleurs.CONFIGS)
        configs.add(known[code])
    return sorted(configs) or DEFAULT_CONFIGS


def folder_name(name: str, configs: list[str]) -> str:
    return name if configs == DEFAULT_CONFIGS else f"{name}-{digest(configs)[:8]}"


def fetch(configs: list[str], train_minutes: float, files: Path) -> Corpus:
    minutes = {"train": train_minutes, **EVALUATION_MINUTES}
    rows, num_listed = [], 0
    with progress("Fetching FLEURS", len(configs) * sum(minutes.values())) as advance:
        for config in configs:
            folder = files / "fleurs" / REVISION[:12] / config
            for split, wanted in minutes.items():
                listed = _listed(folder, split)
                names = _first_clips(folder, split, set(listed), wanted * 60)
                rows += [listed[name] | {"path": str(folder / split / name)} for name in names]
                num_listed += len(listed)
                advance(wanted)
    excluded = {"utterances beyond the fetched minutes": num_listed - len(rows)}
    return assemble("fleurs", rows, _REPOSITORY, official=True, excluded=excluded)


def _listed(folder: Path, split: str) -> dict[str, Row]:
    path = folder / f"{split}.tsv"
    if path.exists():
        return fleurs.read_list(path, folder.parent)
    with _download(f"{folder.name}/{path.name}") as chunks, atomic(path) as scratch:
        scratch.write_bytes(b"".join(chunks))
    try:
        return fleurs.read_list(path, folder.parent)
    except UserError:
        path.unlink()  # a proxy's sign-in page must not stay in the list's place
        raise


def _first_clips(folder: Path, split: str, listed: set[str], seconds: float) -> list[str]:
    """The shortest start of the archive that lasts `seconds`, so smaller subsets nest in larger."""
    record = folder / f"{split}.json"
    lengths: dict[str, float] = json.loads(read_text(record)) if record.exists() else {}
    is_enough = sum(lengths.values()) >= seconds or lengths.keys() == listed
    if not (is_enough and all((folder / split / name).exists() for name in lengths)):
        lengths = {}
        with _download(f"{folder.name}/audio/{split}.tar.gz") as chunks:
            # As a stream, `tarfile` only calls `read(RECORDSIZE)`.
            archive: Any = SimpleNamespace(read=lambda _: next(chunks, b""))
            for path in fleurs.unpack(archive, listed, folder / split):
                lengths[path.name] = length_seconds(str(path))
                if sum(lengths.values()) >= seconds:
                    break
        write_json(record, lengths)
    names, total = [], 0.0
    for name, length in lengths.items():
        if total < seconds:
            names.append(name)
            total += length
    if total < seconds:
        say(f"FLEURS {folder.name} has only {total / 60:.1f} minutes of {split} audio.")
    return names


@contextmanager
def _download(name: str) -> Iterator[Iterator[bytes]]:
    url = huggingface_hub.hf_hub_url(
        _REPOSITORY, f"data/{name}", repo_type="dataset", revision=REVISION
    )
    failures = (httpx.HTTPError, ConnectionError, *fleurs.ARCHIVE_ERRORS)
    try:
        with huggingface_hub.get_session().stream(
            "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=60
        ) as response:
            hf_raise_for_status(response)
            yield response.iter_bytes(tarfile.RECORDSIZE)
    except failures as error:
        raise UserError(
            f"Cannot download {url} ({str(error).strip() or type(error).__name__}). "
            "Check the connection and repeat the command; what has arrived is kept."
        ) from error
