"""A fixed subset of FLEURS: the first minutes of each of its archives on the Hub."""

import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ... import UserError
from ..._utils.files import atomic, digest, write_json
from ..._utils.progress import progress, say
from ..manifest import labels
from ..manifest.corpus import Listing
from . import fleurs
from .common import Row, length_seconds, make_corpus, read_state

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


def fetch(configs: list[str], train_minutes: float, files: Path) -> Listing:
    minutes = {"train": train_minutes, **EVALUATION_MINUTES}
    rows, num_listed = [], 0
    with progress("Fetching FLEURS", len(configs) * sum(minutes.values())) as advance:
        for config in configs:
            folder = files / "fleurs" / REVISION[:12] / config
            for split, split_minutes in minutes.items():
                listed = _fetch_list(folder, split)
                names = _fetch_clips(folder, split, set(listed), split_minutes * 60)
                rows += [listed[name] | {"path": str(folder / split / name)} for name in names]
                num_listed += len(listed)
                advance(split_minutes)
    excluded = {"utterances beyond the fetched minutes": num_listed - len(rows)}
    return make_corpus("fleurs", rows, _REPOSITORY, official=True, excluded=excluded)


def _fetch_list(folder: Path, split: str) -> dict[str, Row]:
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


def _fetch_clips(folder: Path, split: str, listed: set[str], seconds: float) -> list[str]:
    """Download an archive's first `seconds` of clips, so that smaller subsets nest in larger."""
    lengths_path = folder / f"{split}.json"
    clip_seconds: dict[str, float] = read_state(lengths_path)
    is_enough = sum(clip_seconds.values()) >= seconds or clip_seconds.keys() == listed
    if not (is_enough and all((folder / split / name).exists() for name in clip_seconds)):
        clip_seconds = {}
        with _download(f"{folder.name}/audio/{split}.tar.gz") as chunks:
            # As a stream, `tarfile` only calls `read(RECORDSIZE)`.
            archive: Any = SimpleNamespace(read=lambda _: next(chunks, b""))
            for path in fleurs.unpack(archive, listed, folder / split):
                clip_seconds[path.name] = length_seconds(str(path))
                if sum(clip_seconds.values()) >= seconds:
                    break
        write_json(lengths_path, clip_seconds)
    names, total_seconds = [], 0.0
    for name, length in clip_seconds.items():
        if total_seconds < seconds:
            names.append(name)
            total_seconds += length
    if total_seconds < seconds:
        say(f"FLEURS {folder.name} has only {total_seconds / 60:.1f} minutes of {split} audio.")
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
