"""Options and weights as JSON-like facts for a fingerprint."""

import re
from collections.abc import Mapping
from pathlib import Path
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


def describe(option: Any) -> Any:
    """The same in every process. A path or an array counts by its content."""
    match option:
        case None | int() | float() | str():
            return option
        case Tensor() | np.ndarray():
            return _array_digest(option)
        case Path():
            return _path_digest(option)
        case Mapping():
            return sorted(map(describe, option.items()), key=repr)
        case list() | tuple():
            return list(map(describe, option))
        case set() | frozenset():
            return sorted(map(describe, option), key=repr)
    return re.sub(r" at 0x\w+", "", getattr(option, "__qualname__", None) or repr(option))


def _path_digest(path: Path) -> str:
    """Of a folder only the settings are hashed; its weights count once they are loaded."""
    if path.is_dir():
        return fingerprint("folder", sorted([*path.glob("*.json"), *path.glob("*.yaml")]))
    return fingerprint("file", [path]) if path.is_file() else path.name
