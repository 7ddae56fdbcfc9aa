"""`accelerate`: calling a net through Dynamo, wherever that can pay.

Dynamo reads the Python, and guards all that it read. So hooks, globals, `print`, branches and modes
are followed with no code of ours. Each stretch of tensor operations then goes to `Program`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_any_mode_without_ignore_compile_internals

from speedy_kernels import convolution
from speedy_kernels.program import Program, Switches
from speedy_kernels.report import CURRENT, Report

MOST_READINGS = 16  # calls of one accelerated net for which Dynamo has to read its Python again

_DYNAMO = {
    # By default Dynamo takes these for constant, and would miss a change of them.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # such as a weight's `requires_grad`
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    # It would draw NumPy's random numbers from PyTorch, and drop a `Function`'s second derivative.
    "trace_numpy": False,
    "capture_autograd_function": False,
    # What it cannot read runs as written.
    "suppress_errors": True,
    # Its own limits add up over all the nets of a process. Ours, above, is for each net.
    "recompile_limit": 10**9,
    "accumulated_recompile_limit": 10**9,
}
# It does what `config.patch` does, in a fraction of the time. Every step pays for this.
_configure_dynamo = torch._dynamo.config._make_closure_patcher(**_DYNAMO)


def accelerate(
    net: Callable,
    *,
    fused: bool = True,
    graphs: bool = True,
    compile: bool = False,
    winograd: bool = True,
    packing: bool = True,
) -> Callable:
    """A callable that computes the same as `net` in less time. Any function of tensors will do.

    It shares the net's weights, so go on training and saving the net itself.

        fused: on CUDA, run pool, BatchNorm and activation as a few Triton kernels
        graphs: on CUDA, record each pass once, and replay it without Python
        compile: on any device, use Inductor in the place of our kernels and convolutions
        winograd: on a CPU in fp32, compute wide convolutions with fewer products
        packing: on a CPU with AMX in bf16, convolve small feature maps many images at a time
    """
    weights = list(net.parameters()) if isinstance(net, nn.Module) else []
    weights = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
    has_wide_layers = any(weight.is_cpu and convolution.is_wide(weight) for weight in weights)
    methods = convolution.methods(winograd, packing) if has_wide_layers else ()
    may_use_cuda = any(w.is_cuda for w in weights) if weights else torch.cuda.is_available()
    has_offer = compile or methods or (may_use_cuda and (fused or graphs))
    if not has_offer or not torch._dynamo.is_dynamo_supported():
        return net
    architecture = tuple((weight.shape, weight.device) for weight in weights)
    return Accelerated(net, Switches(fused, graphs, compile, methods), Report(architecture))


def _call(net: Callable, *args: Any, **kwargs: Any) -> Any:
    """Dynamo starts here, so that it also reads the net's own hooks."""
    return net(*args, **kwargs)


@functools.cache
def _compiled(switches: Switches) -> Callable:
    """All nets share it, so one of a known architecture needs no new reading or capture."""

    def backend(trace: torch.fx.GraphModule, _examples: list[Tensor]) -> Program:
        return Program(trace, switches)

    return torch.compile(_call, backend=backend, dynamic=False)


def _is_watched() -> bool:
    """By a FLOP counter, a `vmap` or a hook on every module, none of which Dynamo guards."""
    return (
        is_in_any_mode_without_ignore_compile_internals()
        or torch._C._are_functorch_transforms_active()
        or bool(nn.modules.module._has_any_global_hook())
    )


class Accelerated:
    """What `accelerate` returns. Its `report` says what has really run."""

    def __init__(self, net: Callable, switches: Switches, report: Report) -> None:
        self._net, self._switches, self.report = net, switches, report
        self._readings = 0

    def __getattr__(self, name: str) -> Any:
        """So that `net = accelerate(net)` keeps `parameters`, `eval` and the rest."""
        return getattr(object.__getattribute__(self, "_net"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.report.calls += 1
        if self.report.has_given_up or not self._may_gain(args or [*kwargs.values()]):
            return self._net(*args, **kwargs)
        frames = torch._dynamo.utils.counters["frames"]
        read_before = frames["total"]
        token, restore_dynamo = CURRENT.set(self.report), _configure_dynamo()
        try:
            outputs = _compiled(self._switches)(self._net, *args, **kwargs)
        finally:
            restore_dynamo()
            CURRENT.reset(token)
        self.report.end_call()
        self._readings += frames["total"] > read_before
        if self._readings == MOST_READINGS:
            self.report.give_up("a shape, or a value that the net reads, keeps changing")
        return outputs

    def _may_gain(self, first: Any) -> bool:
        """By the first argument, which should be a tensor or a list of them."""
        while isinstance(first, tuple | list) and first:
            first = first[0]
        if not isinstance(first, Tensor) or _is_watched():
            return False
        if first.is_cuda or self._switches.compile:
            return True
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else first.dtype
        return convolution.method_for(first, dtype, self._switches.methods) is not None
