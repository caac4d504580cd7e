"""Options, weights and notebook code as JSON-like facts for a fingerprint."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from .located import fingerprint


def weights_digest(module: nn.Module) -> str:
    """Covers parameters, buffers, and the numbers and arrays kept as plain attributes."""
    facts = {}
    for prefix, part in module.named_modules():
        tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        for name, value in [*tensors, *vars(part).items()]:
            if isinstance(value, Tensor) and value.grad_fn:  # computed from the parameters
                continue
            if isinstance(value, Tensor | np.ndarray):
                facts[f"{prefix}.{name}"] = _array_digest(value)
            elif isinstance(value, int | float) and name != "training":
                facts[f"{prefix}.{name}"] = value
    return fingerprint(facts)


def _array_digest(array: Tensor | np.ndarray) -> str:
    if isinstance(array, np.ndarray):
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    elif nn.parameter.is_lazy(array) or array.is_meta:
        return "unset"
    else:
        dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
        content = dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data
    return f"{array.dtype} {tuple(array.shape)} {xxhash.xxh3_64_hexdigest(content)}"


class Describer:
    """Code from a script or notebook is spelled out; of other code it notes the `modules`."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._open: list[int] = []

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._open:
            return "itself"
        self._open.append(id(value))
        try:
            return self._describe(value)
        finally:
            self._open.pop()

    def _describe(self, value: Any) -> Any:
        match value:
            case ModuleType():
                self.modules.add(value.__name__)
                return value.__name__
            case Tensor() | np.ndarray():
                return _array_digest(value)
            case nn.Module():
                return [self(type(value)), weights_digest(value)]
            case Path():
                return _path_digest(value)
            case Mapping():
                return sorted(([self(key), self(item)] for key, item in value.items()), key=repr)
            case list() | tuple():
                return [self(item) for item in value]
            case set() | frozenset():
                return sorted(map(self, value), key=repr)
            case functools.partial():
                return self([value.func, value.args, value.keywords])
            case MethodType():
                return self([value.__func__, value.__self__])
            case property():
                return self([value.fget, value.fset])
            case functools.cached_property():
                return self(value.func)
            case CodeType():
                return [value.co_code.hex(), value.co_names, self(value.co_consts)]
        if _is_importable(value):
            self.modules.add(value.__module__)
            return f"{value.__module__}:{value.__qualname__}"
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if inspect.isroutine(member) or not name.startswith(("__", "_abc_"))
            }
            return self([value.__name__, value.__bases__, members])
        if hasattr(value, "__wrapped__"):  # also a static or class method
            return self(value.__wrapped__)
        if " at 0x" not in (text := repr(value)):
            return [self(type(value)), text]
        return self([type(value), getattr(value, "__dict__", None)])

    def _function(self, function: FunctionType) -> Any:
        code, known = function.__code__, dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                known[name] = cell.cell_contents
        read, written = set(), {"__file__"}
        for step, following in itertools.pairwise(_instructions(code)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                (written if following.argval == "append" else read).add(step.argval)
            elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                written.add(step.argval)
        # A counter or a log that the function itself changes would differ from call to call.
        used = {name: known[name] for name in read - written if name in known}
        return self([code, function.__defaults__, function.__kwdefaults__, used])


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_importable(value: Any) -> bool:
    home, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(home, str) or not isinstance(name, str) or "<" in name:
        return False
    # A spawned worker knows the main script as `__mp_main__`.
    return home not in ("__main__", "__mp_main__") and bool(
        getattr(sys.modules.get(home), "__spec__", None)
    )


def _path_digest(path: Path) -> str:
    """Of a folder only the settings are hashed; its weights count once they are loaded."""
    if path.is_dir():
        return fingerprint("folder", sorted([*path.glob("*.json"), *path.glob("*.yaml")]))
    return fingerprint("file", [path]) if path.is_file() else path.name
