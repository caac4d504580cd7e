"""A fixed subset of FLEURS: the first minutes of sound in each of its archives on the Hub."""

import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import huggingface_hub
import soundfile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from ... import UserError
from ..._utils.files import atomic, digest, write_json
from ..._utils.progress import progress, say
from ..audio.errors import as_audio_error
from ..audio.sound import has_sound
from ..manifest import labels
from ..manifest.corpus import Listing
from . import fleurs
from .common import Row, make_listing, read_state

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
    rows, num_listed, num_silent = [], 0, 0
    with progress("Fetching FLEURS", len(configs) * sum(minutes.values())) as advance:
        for config in configs:
            folder = files / "fleurs" / REVISION[:12] / config
            for split, split_minutes in minutes.items():
                listed = _fetch_list(folder, split)
                clip_seconds = _fetch_clips(folder, split, set(listed), split_minutes * 60)
                names = [name for name, seconds in clip_seconds.items() if seconds]
                num_silent += len(clip_seconds) - len(names)
                rows += [listed[name] | {"path": str(folder / split / name)} for name in names]
                num_listed += len(listed)
                advance(split_minutes)
    excluded = {
        "utterances beyond the fetched minutes": num_listed - len(rows) - num_silent,
        "clips without sound": num_silent,
    }
    return make_listing("fleurs", rows, _REPOSITORY, official=True, excluded=excluded)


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


def _fetch_clips(folder: Path, split: str, listed: set[str], seconds: float) -> dict[str, float]:
    """Download an archive's first `seconds` of sound, so that smaller subsets nest in larger."""
    order_path = folder / f"{split}.json"
    on_disk = takewhile(Path.exists, (folder / split / name for name in read_state(order_path)))
    clip_seconds = _first_sound(on_disk, seconds)
    if sum(clip_seconds.values()) < seconds and clip_seconds.keys() != listed:
        with _download(f"{folder.name}/audio/{split}.tar.gz") as chunks:
            # As a stream, `tarfile` only calls `read(RECORDSIZE)`.
            archive: Any = SimpleNamespace(read=lambda _: next(chunks, b""))
            clip_seconds = _first_sound(fleurs.unpack(archive, listed, folder / split), seconds)
        write_json(order_path, clip_seconds)
    if (total_seconds := sum(clip_seconds.values())) < seconds:
        say(f"FLEURS {folder.name} has only {total_seconds / 60:.1f} minutes of {split} audio.")
    return clip_seconds


def _first_sound(paths: Iterable[Path], seconds: float) -> dict[str, float]:
    """The lengths of the first clips that make up `seconds`; 0 for those without sound."""
    clip_seconds = {}
    for path in paths:
        with as_audio_error(str(path), soundfile.LibsndfileError):
            wave, rate = soundfile.read(path, dtype="float32")
        clip_seconds[path.name] = len(wave) / rate if has_sound(wave) else 0.0
        if sum(clip_seconds.values()) >= seconds:
            break
    return clip_seconds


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
