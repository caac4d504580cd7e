"""Reading a checkpoint that holds other libraries' objects, without running or importing them."""

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from ... import UserError

_REBUILDS_TENSORS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _Stub:
    """Stands in for any other class or function, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Stub":
        return _Stub(*arguments)

    def _ignore(self, *items: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _REBUILDS_TENSORS:
            return super().find_class(module, name)
        return type(name, (_Stub,), {})


def _load(file: BinaryIO, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def read_checkpoint(path: Path) -> Any:
    try:
        is_zip = zipfile.is_zipfile(path)
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                # torch would hand such an archive to its script loader.
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise ValueError("it is a TorchScript program")
        stubbing = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
        # Mapping the file leaves the optimiser's state, two thirds of it, on disk.
        return torch.load(path, "cpu", pickle_module=stubbing, weights_only=False, mmap=is_zip)
    except Exception as error:  # a damaged pickle can raise anything
        reason = str(error).partition(". ")[0] or type(error).__name__
        raise UserError(
            f"Cannot read {path} as a checkpoint ({reason}). Check that it was copied whole."
        ) from error


def as_plain(value: Any) -> Any:
    """omegaconf nodes, argparse namespaces and enums as dicts, lists and scalars."""
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if not isinstance(value, _Stub):
        return value
    if not isinstance(value.state, dict):
        return as_plain(value.arguments[-1]) if value.arguments else None
    for key in ("_content", "_val"):
        if key in value.state:
            return as_plain(value.state[key])
    return as_plain({key: item for key, item in value.state.items() if not key.startswith("_")})
