"""`hf:ID_OR_DIR`: a transformers checkpoint, of which only the needed files are fetched."""

import fnmatch
import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ... import UserError
from ..card import Card
from .located import Located, UnavailableError, fingerprint

if TYPE_CHECKING:
    from torch import nn

_PREPROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
VOCABULARY_FILE = "vocab.json"
_OPTIONS, _CTC_OUTPUTS = ["trim", "output"], ["logits", "pllr"]
# By preference. Repositories also hold other frameworks' copies and gigabytes of indexes.
_WEIGHT_FILES = {
    "model.safetensors": [],
    "model.safetensors.index.json": ["model-*-of-*.safetensors"],
    "pytorch_model.bin": [],
    "pytorch_model.bin.index.json": ["pytorch_model-*-of-*.bin"],
}


def locate(card: Card, target: str) -> Located:
    for option in card.options:
        if option not in _OPTIONS:
            raise UserError.unknown(f"option of {card.name}:", option, _OPTIONS)
    if "output" in card.options and card.options["output"] not in _CTC_OUTPUTS:
        raise UserError.unknown(f"output of {card.name}:", card.options["output"], _CTC_OUTPUTS)
    folder, revision = on_disk(card, target) or _download(card, target)

    def build() -> "nn.Module":
        from ..checkpoint import build_encoder

        return build_encoder(folder, card.name, folder / VOCABULARY_FILE, **card.options)

    return Located(card, fingerprint(card.options, _needed_files(card, folder)), build, revision)


def on_disk(card: Card, target: str) -> tuple[Path, str | None] | None:
    """The checkpoint's folder and Hub commit, if nothing has to be downloaded.

    A cached copy is used without asking the Hub, so that a sweep never mixes two revisions.
    """
    folder = card.folder / Path(target).expanduser()
    if folder.is_dir():
        return folder, None
    if target.startswith((".", "/", "~")) or target.count("/") > 1:
        raise UserError(f"There is no folder {folder}. Give hf: a Hub id or a checkpoint's folder.")
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(target, "config.json", revision=card.revision)
    except errors.HFValidationError as error:
        raise UserError(f"'{target}' is neither a folder nor a Hub id. {error}") from error
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    try:
        _needed_files(card, snapshot)
    except UserError:  # an interrupted download
        return None
    return snapshot, snapshot.name


def _download(card: Card, repo_id: str) -> tuple[Path, str]:
    """File by file: `snapshot_download` waits for ever for a silent Hub, and for its threads."""
    from huggingface_hub import constants, hf_hub_download, model_info

    try:
        info = model_info(repo_id, revision=card.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        listed = [file.rfilename for file in info.siblings or []]
        weights = next(
            ([name, *more] for name, more in _WEIGHT_FILES.items() if name in listed), []
        )
        fetch = partial(hf_hub_download, repo_id, revision=card.revision)
        for pattern in (*_PREPROCESSOR_FILES, *weights, *_ctc_files(card)):
            for name in fnmatch.filter(listed, pattern):
                fetch(name)
        # Last, since `on_disk` takes it for the sign of a finished download.
        folder = Path(str(fetch("config.json"))).parent
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise UnavailableError(
            f"Could not fetch {repo_id} from the Hugging Face Hub: {_diagnosis(error)} "
            "A local copy can be named with hf:FOLDER."
        ) from error
    return folder, folder.name


def _diagnosis(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not downloaded, and HF_HUB_OFFLINE is set. Unset it once."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on its page, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Check the card's revision."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "it lacks a file that a transformers checkpoint has. Check the id."
    if status in (401, 404):
        return f"it is unknown or private (HTTP {status}). Check the id, or run `hf auth login`."
    if status == 403:
        return "access is refused (HTTP 403). Check the rights of your token with `hf auth whoami`."
    if status == 429:
        return "too many requests (HTTP 429). Wait some minutes; `hf auth login` raises the limit."
    if status and status >= 500:
        return f"the Hub is failing (HTTP {status}). Try again later."
    if isinstance(error, OSError) and error.errno:
        return f"{constants.HF_HUB_CACHE}: {error.strerror}. Make room there, or set HF_HOME."
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"no usable answer ({detail}). Check the network and any proxy, or try again later."


def _ctc_files(card: Card) -> list[str]:
    return [VOCABULARY_FILE] if "output" in card.options else []


def _needed_files(card: Card, folder: Path) -> list[Path]:
    preprocessors = [folder / name for name in _PREPROCESSOR_FILES if (folder / name).is_file()]
    if not preprocessors:
        raise UserError(
            f"{folder} has no preprocessor_config.json, which says how the model expects its "
            "audio. Save the checkpoint's feature extractor there."
        )
    name = next((name for name in _WEIGHT_FILES if (folder / name).is_file()), "model.safetensors")
    weights = [name]
    if name.endswith(".json"):
        try:
            weights = sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder / name} is damaged. Save the model again.") from error
    files = [folder / "config.json", *preprocessors, *(folder / name for name in weights)]
    if missing := [path.name for path in files if not path.is_file()]:
        raise UserError(f"{folder} has no {missing[0]}. Save the model there with save_pretrained.")
    for name in _ctc_files(card):
        if not (folder / name).is_file():
            raise UserError(
                f"{card.name} asks for a CTC recogniser's output, but {folder} has no {name}. "
                "Save the recogniser's tokenizer there, or remove 'output' from the card."
            )
        files.append(folder / name)
    return files
