"""A second device without hardware: it computes on the CPU, and refuses what CUDA refuses.

It shows tensors on the wrong device and runs the branches that a CPU never takes. It says nothing
about CUDA's kernels, streams or memory.
"""

from contextlib import contextmanager
from importlib import import_module

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

# The index sets it apart from the plain `meta` on which transformers builds its models.
GPU = torch.device("meta", 0)
aten = torch.ops.aten
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnGpu(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=GPU, **layout
        )
        self.held = values
        return self

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


def dispatch(operation, arguments, options):
    tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
    reads_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
    gives_gpu = options["device"] == GPU if options.get("device") else reads_gpu
    if not (reads_gpu or gives_gpu):
        return operation(*arguments, **options)
    family = operation.overloadpacket
    if family is aten.copy_:
        gives_gpu, tensors = isinstance(arguments[0], OnGpu), []
    elif family is aten._to_copy:
        tensors = []
    elif family in TAKE_CPU_INDICES and isinstance(arguments[0], OnGpu):
        tensors = arguments[2:3]
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operation} got tensors of two devices")
    if options.get("generator"):
        raise RuntimeError(f"{operation} got a CPU's generator")

    held, keys = tree_map_only(OnGpu, lambda tensor: tensor.held, (arguments, options))
    result = operation(*held, **keys | ({"device": "cpu"} if options.get("device") else {}))
    if not gives_gpu:
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, arguments, options, arguments[0])
    if family.__name__.endswith("_") and isinstance(result, torch.Tensor):
        return arguments[0]
    return tree_map_only(torch.Tensor, OnGpu, result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


class Literals(TorchFunctionMode):
    """torch would drop the values of a Python list on its way to a `meta` device."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function in (torch.tensor, torch.as_tensor) and options.get("device") == GPU:
            return function(*arguments, **options | {"device": None}).to(GPU)
        if arguments and isinstance(first := arguments[0], OnGpu):
            if function is torch.Tensor.new_tensor:
                return OnGpu(function(first.held, *arguments[1:], **options))
            if function is torch.Tensor.__getitem__ and isinstance(arguments[1], list):
                return first[torch.tensor(arguments[1])]
        return function(*arguments, **options)


@contextmanager
def pretend_gpu(monkeypatch):
    """Within the block, lidbench chooses `GPU`."""
    autocast, adam = torch.autocast, import_module("torch.optim.adam")
    with monkeypatch.context() as patch, Literals(), Operations():
        for module in ("ranks", "systems.restore"):
            patch.setattr(f"lidbench.bench.{module}.choose_device", lambda name: GPU)
        patch.setattr(torch, "autocast", lambda _, *rest, **keys: autocast("cpu", *rest, **keys))
        patch.setattr(torch, "is_autocast_enabled", lambda _=None: False)
        patch.setattr(adam, "_device_dtype_check_for_fused", lambda *_, **__: None)
        yield
