"""A run as one ONNX file."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from ... import UserError, __version__
from ..._utils.files import atomic
from ..._utils.progress import say
from ...leaderboard.comparison.finding import run_folder
from ...leaderboard.record.storage import read_result
from ..config.settings import flatten
from ..config.unused import check_idle
from ..exporting import limits
from ..systems.network import Network
from ..systems.restore import restore, stored_config

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def export(run: str | Path, out: str | Path, trust: bool = False, **keys: Any) -> dict[str, Any]:
    """Write the file `out`, once it has given the run's own fp32 scores of some speech.

    Its input `wave` is float32 `(1, samples)` at 16 kHz, and its output `probabilities` is
    `(1, languages)`. Returns its `path`, `bytes`, `languages`, `run` and `licence`, and the
    `largest_difference` from the run's probabilities.
    """
    path, overrides = _target(out), flatten(keys)
    result = read_result(run_dir := run_folder(run))
    limits.check_result(result)
    check_idle(overrides, ["device", "precision"], "a model is exported on the CPU, in fp32")
    check_idle(overrides, ["cache.dir"], "exporting stores nothing there")
    overrides["device"] = "cpu"
    limits.check_config(stored_config(result, overrides, trust))
    if not all(map(find_spec, _PACKAGES)):
        raise UserError(f"Exporting needs ONNX's libraries. Run: pip install {' '.join(_PACKAGES)}")
    from ..exporting.check import check
    from ..exporting.graph import build_model

    network = cast(Network, restore(run_dir, overrides | {"precision": "fp32"}, trust))
    limits.check_network(network)
    languages, upstream = list(network.data.languages), network.upstream
    facts = {"run": result["id"], "licence": upstream.located.card.licence or "unknown"}

    say(f"Tracing {upstream.name} and the head {network.model.spec.name}.")
    model = build_model(network)
    model.producer_version = __version__
    for key, text in (facts | {"languages": json.dumps(languages)}).items():
        model.metadata_props.add(key=key, value=text)
    difference = check(model, network)
    with atomic(path) as scratch:
        num_bytes = scratch.write_bytes(model.SerializeToString())
    file = {"path": str(path), "bytes": num_bytes, "languages": languages}
    return file | facts | {"largest_difference": difference}


def _target(out: str | Path) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise UserError(f"Cannot write a model to {out}. Name a file that ends in .onnx.")
    return path
