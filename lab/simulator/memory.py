"""Computing on the CPU, in the memory that PyTorch believes to be a GPU's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
CONVOLUTIONS = {"convolution", "convolution_backward"}


class Simulation(TorchDispatchMode):
    """It stands for the hardware, so `torch.compile` goes on compiling under it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_fake = any(kind is not Tensor for kind in types)  # as Dynamo's examples are
        if is_fake or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # autograd has not taken `conv2d` and its like apart
            with self:
                if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        return func(*args, **kwargs) if func.is_view else self.simulate(func, args, kwargs)

    def simulate(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def on_cpu(value: Any) -> Any:
    """An argument for a CPU. A tensor keeps its memory, but does not keep that alive."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    cpu, storage = torch.device("cpu"), value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=cpu)
    return tensor.set_(alias, value.storage_offset(), value.shape, value.stride())


def compute(name: str, function: Callable, args: Any, kwargs: Any, outputs: list[Any]) -> None:
    """Fill the outputs that PyTorch's CUDA code has allocated. All are `on_cpu` already."""
    if name in MATRIX_PRODUCTS | CONVOLUTIONS:  # tensor cores sum in fp32
        args = tree_map_only(Tensor, lambda t: t.float() if t.itemsize == 2 else t, args)
    for output, result in zip(outputs, tree_leaves(function(*args, **kwargs)), strict=False):
        is_wanted = isinstance(output, Tensor) and result is not None and output.numel()
        if is_wanted and output.data_ptr() != result.data_ptr():
            output.copy_(result)


def is_solver(name: str) -> bool:
    """`eigh`, `svd` and their like, whose CUDA code reads a status from the GPU."""
    return "linalg_e" in name or "linalg_s" in name


def reads_values(func: Any, args: Any) -> bool:
    """Whether the host needs the GPU's values in the middle of the operation."""
    name = func.overloadpacket.__name__
    if name.startswith(("index", "_index_put")):
        indices = [t for t in tree_leaves(args[1:2]) if isinstance(t, Tensor)]
        has_mask = any(index.dtype == torch.bool for index in indices)
        return has_mask and (name == "index" or args[2].is_cuda or args[2].ndim > 0)
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return is_solver(name) or not tags.isdisjoint(func.tags)
