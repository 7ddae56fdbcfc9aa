"""Whether a graph of Dynamo's only computes its outputs from its inputs.

A fast pass runs on copies or aliases of the inputs, hands out copies of the outputs, and may be
computed again. So the graph may do nothing else, except move BatchNorm's statistics.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from speedy_kernels.passes import RandomState, copies
from speedy_kernels.patterns import example, norms

_LIBRARIES = "torch", "_operator", "builtins", "math"
# These reach past the tensor, into autograd or into memory that no version counts.
_EFFECTS = "register_hook", "retain_grad", "backward", "requires_grad_", "_get_data_attr", "set_"


class Facts(NamedTuple):
    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # of the inputs
    statistics: tuple[int, ...]  # which inputs are BatchNorm's running ones; no output reads them
    operands: tuple[int, ...]  # which inputs only one product reads, and so autocast casts
    learns: tuple[bool, ...]  # whether each output has a gradient
    is_random: bool
    has_host_tensors: bool  # a CUDA graph would keep their first values


def _is_plain_arithmetic(node: fx.Node) -> bool:
    target: Any = node.target
    if getattr(target, "__name__", target) in _EFFECTS:
        return False
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    if isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")  # any other may run the user's Python
    return str(getattr(target, "__module__", None) or "torch").split(".")[0] in _LIBRARIES


def _statistics(graph: fx.Graph) -> Iterator[int]:
    training = norms(graph, training=True)
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        is_running = all(user in training and node in user.args[1:3] for user in node.users)
        is_counter = all(
            user.target == "add_" and user.args == (node, 1) and not user.users
            for user in node.users
        )
        if is_running or is_counter:
            yield place


def _operands(graph: fx.Graph) -> Iterator[int]:
    if any("autocast" in str(node.target) for node in graph.nodes if node.op == "call_function"):
        return  # the net has a precision of its own
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        if len(node.users) == 1 and example(node).dtype == torch.float32:
            (user,) = node.users
            if user.target in (torch.conv2d, F.linear) and node in user.args[:2]:
                yield place


def _feeds_another(outputs: Sequence[Tensor]) -> bool:
    """Then the caller could ask for one output's gradient with respect to the other."""
    ends = {(t.grad_fn, t.output_nr) for t in outputs if t.grad_fn}
    pending = [node for node, _ in ends]
    seen = set(pending)
    while pending:
        for node, number in pending.pop().next_functions:
            if (node, number) in ends:
                return True
            if node and node not in seen:
                seen.add(node)
                pending.append(node)
    return False


def _is_written(copy: Tensor, original: Tensor) -> bool:
    """BatchNorm's own writes get no new version."""
    return bool(copy._version) or not copy.allclose(original, rtol=0, atol=0, equal_nan=True)


def _memory(tensors: Sequence[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def examine(trace: fx.GraphModule, inputs: Sequence[Tensor]) -> Facts:
    """It reads the graph, and tries it on copies of the inputs. An error says what else it does."""
    if odd := next((node for node in trace.graph.nodes if not _is_plain_arithmetic(node)), None):
        raise ValueError(f"it uses {getattr(odd.target, '__name__', odd.target)}")
    values = [node.meta.get("example_value") for node in trace.graph.nodes]
    devices = {value.device for value in values if isinstance(value, Tensor)}
    is_usual = all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in inputs)
    if not inputs or not is_usual or len(devices - {torch.device("cpu")}) > 1:
        raise ValueError("its inputs are not plain tensors on one device")
    device = min(devices, key=lambda device: device.type == "cpu")
    statistics = tuple(_statistics(trace.graph))

    with (start := RandomState.of(device)).again(), torch.set_grad_enabled(torch.is_grad_enabled()):
        learns = torch.is_grad_enabled()
        trial = [tensor.clone() for tensor in copies(inputs)]  # a leaf would refuse to be written
        outputs = trace.forward(*trial)
        is_random = not all(map(torch.equal, start.states, RandomState.of(device).states))
        if torch.is_grad_enabled() != learns:
            raise ValueError("it switches gradients on or off")
    if any(_is_written(trial[i], t) for i, t in enumerate(inputs) if i not in statistics):
        raise ValueError("it writes to an input, a weight or a buffer")
    if not all(isinstance(output, Tensor) for output in outputs):
        raise ValueError("it computes what is no tensor")
    if len(_memory(outputs) - _memory(trial)) < len(outputs) or _feeds_another(outputs):
        raise ValueError("a hook or a graph break lets its inner tensors out")
    learning = tuple(output.requires_grad for output in outputs)
    operands = tuple(_operands(trace.graph))
    dtypes = tuple(tensor.dtype for tensor in inputs)
    return Facts(device, dtypes, statistics, operands, learning, is_random, len(devices) > 1)
