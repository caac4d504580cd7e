"""Running experiments. Each function takes what the command of the same name takes.

run(data="corpus/manifest.csv", upstream="wavlm-large", train={"epochs": 10})
sweep("grid.yaml", upstream=["fbank", "mhubert-147"], seed=[1, 2, 3])
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.alignment import align
    from .api.attribution import attribute
    from .api.embeddings import embeddings
    from .api.evaluation import evaluate
    from .api.experiments import run, sweep
    from .api.exporting import export
    from .api.fusion import fuse
    from .api.importing import import_scores
    from .api.paper import plot, table
    from .api.prediction import load_run, predict
    from .api.tabulation import results
    from .api.verification import verify

__all__ = [
    "align",
    "attribute",
    "embeddings",
    "evaluate",
    "export",
    "fuse",
    "import_scores",
    "load_run",
    "plot",
    "predict",
    "results",
    "run",
    "sweep",
    "table",
    "verify",
]

_MODULES = {
    "run": "api.experiments",
    "sweep": "api.experiments",
    "evaluate": "api.evaluation",
    "predict": "api.prediction",
    "load_run": "api.prediction",
    "embeddings": "api.embeddings",
    "results": "api.tabulation",
    "export": "api.exporting",
    "attribute": "api.attribution",
    "fuse": "api.fusion",
    "align": "api.alignment",
    "import_scores": "api.importing",
    "table": "api.paper",
    "plot": "api.paper",
    "verify": "api.verification",
}


def __getattr__(name: str) -> Any:
    # Imported on use, so that `lidbench --help` loads neither torch nor a table library.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
