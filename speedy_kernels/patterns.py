"""The stretches of a graph of Dynamo's that we have something faster for.

Dynamo has looked inside the layers, so `nn.GELU()` is a call of `F.gelu` here. Each node carries an
example of its value, with the true shape, type and layout.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.modules.utils import _pair

from speedy_kernels import convolution
from speedy_kernels.block import block, frozen_block
from speedy_kernels.launch import kernels_take
from speedy_kernels.stem import folded_convolution, stem


class Swap(NamedTuple):
    """`function(*arguments)` gives a tuple with the value of the last of these nodes."""

    family: str
    nodes: list[fx.Node]
    function: Callable
    arguments: tuple[Any, ...]  # the batch comes first
    is_forked: bool = False  # then the tuple has that value twice; the second is for shortcuts


def example(node: Any) -> Tensor:
    return node.meta["example_value"]


def _is_channels_last(node: fx.Node) -> bool:
    value = example(node)
    return value.ndim == 4 and value.is_contiguous(memory_format=torch.channels_last)


def _options(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """A call's arguments by name. The defaults come in the order of the function's parameters."""
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _successor(node: fx.Node) -> Any:
    """Its only user, if nothing comes between them. Anything there might write to an input."""
    after = node.next
    while after.target == "add_" and not example(after).is_floating_point():  # BatchNorm's counter
        after = after.next
    return after if list(node.users) == [after] else None


def _activation(node: Any) -> str | None:
    if node and node.target is F.gelu and node.kwargs.get("approximate", "none") == "none":
        return "gelu"
    return "silu" if node and node.target is F.silu else None


def _is_pool(node: fx.Node) -> bool:
    """Whether it takes the maximum of 2x2 windows that do not overlap."""
    if node.target not in (F.max_pool2d, torch.max_pool2d):
        return False
    usual = dict(padding=0, dilation=1, ceil_mode=False, return_indices=False)
    given = _options(node, input=None, kernel_size=None, stride=None, **usual)
    sizes = given["kernel_size"], given["stride"] or given["kernel_size"]
    is_usual = all(_pair(given[key]) == _pair(value) for key, value in usual.items())
    return is_usual and all(_pair(size) == (2, 2) for size in sizes) and bool(node.args)


def norms(graph: fx.Graph, training: bool) -> list[fx.Node]:
    """The calls of BatchNorm in this mode, in the form that the layer makes."""
    calls = graph.find_nodes(op="call_function", target=F.batch_norm)
    return [node for node in calls if len(node.args) == 8 and node.args[5] is training]


def _shortcut(total: Any, branch: fx.Node) -> fx.Node | None:
    """What this node adds to the branch, if it is a residual sum."""
    if not total or len(total.all_input_nodes) != 2:
        return None
    if not (
        total.target is operator.add or (total.target, total.args[0]) == (operator.iadd, branch)
    ):
        return None
    (other,) = set(total.all_input_nodes) - {branch}
    ours, theirs = example(branch), example(other)
    return other if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) else None


def _block(norm: Any) -> Iterator[Swap]:
    """BatchNorm with any pool before it, and then its activation, a residual sum, or both."""
    x, *vectors, training, momentum, eps = norm.args
    nodes = [norm]
    if activation := _activation(_successor(norm)):
        nodes.append(_successor(norm))
    if shortcut := _shortcut(_successor(nodes[-1]), nodes[-1]):
        nodes.append(_successor(nodes[-1]))
    if len(nodes) == 1:  # BatchNorm alone has no pass to spare
        return
    if pool := _is_pool(x) and _successor(x) is norm:
        nodes, x = [x, *nodes], x.args[0]
    if not all(vector and example(vector).dtype == torch.float32 for vector in vectors):
        return
    if not all(example(vector).is_contiguous() for vector in vectors):
        return
    if not (_is_channels_last(x) and kernels_take(example(x))):
        return
    arguments = x, shortcut, vectors, float(momentum), float(eps), pool, activation or "identity"
    if training:
        yield Swap("groups", nodes, block, arguments)
    elif not example(nodes[-1]).requires_grad:
        yield Swap("groups", nodes, frozen_block, arguments)


def _forked(swap: Swap, blocks: list[Swap]) -> Swap:
    """A block whose output goes to convolutions and to shortcuts adds their gradients itself."""
    output = swap.nodes[-1]
    sums = {other.nodes[-1] for other in blocks if other.arguments[1] is output}
    others = set(output.users) - sums
    is_only_convolved = others and all(user.target is torch.conv2d for user in others)
    if sums and is_only_convolved and example(output).requires_grad:
        return swap._replace(arguments=(*swap.arguments, True), is_forked=True)
    return swap


def _convolution(node: Any, side: int) -> dict[str, Any] | None:
    """Its arguments, if it is a plain convolution of this size. The padding becomes a number."""
    if not (node and node.target is torch.conv2d):
        return None
    usual = dict(stride=1, padding=0, dilation=1, groups=1)
    given = _options(node, input=None, weight=None, bias=None, **usual)
    padding = given["padding"]
    if isinstance(padding, str):
        padding = (side - 1) / 2 if padding == "same" else 0
    paddings = set(_pair(padding))
    is_plain = {*_pair(given["stride"]), *_pair(given["dilation"]), given["groups"]} == {1}
    has_size = example(given["weight"]).shape[2:] == (side, side)
    if is_plain and has_size and paddings in ({0}, {1}) and _is_channels_last(node):
        return given | {"padding": int(min(paddings))}
    return None


def _stem(node: fx.Node) -> Iterator[Swap]:
    """A 2x2 convolution and its GELU, with any 1x1 convolution between them."""
    first = _convolution(node, side=2)
    if not first or first["padding"]:
        return
    nodes, projection, bias = [node], None, first["bias"]
    second = _convolution(_successor(node), side=1)
    if second and not bias and not second["padding"] and second["input"] is node:
        nodes, projection, bias = [node, _successor(node)], second["weight"], second["bias"]
    output = example(nodes[-1])
    arguments = first["input"], first["weight"], projection, bias, output.dtype
    is_frozen = not output.requires_grad  # the kernel has no backward pass
    widens = example(first["input"]).shape[1] <= output.shape[1]
    has_gelu = _activation(_successor(nodes[-1])) == "gelu"
    if is_frozen and widens and has_gelu and kernels_take(output):
        yield Swap("stem", [*nodes, _successor(nodes[-1])], stem, arguments)
    elif projection:
        yield Swap("fold", nodes, folded_convolution, arguments)


def _wide_convolution(node: fx.Node, methods: Sequence[str]) -> Iterator[Swap]:
    given = _convolution(node, side=3)
    if given and not given["bias"] and convolution.is_wide(example(given["weight"])):
        x, dtype = given["input"], example(node).dtype
        method = convolution.method_for(example(x), dtype, methods)
        if method and _is_channels_last(x) and convolution.takes(method, example(x)):
            arguments = x, given["weight"], given["padding"], method
            yield Swap(method, [node], convolution.convolve, arguments)


def find(graph: fx.Graph, fused: bool, methods: Sequence[str]) -> list[Swap]:
    """With `fused`, for our kernels on CUDA; and for these methods of convolving on a CPU."""
    all_norms = norms(graph, training=True) + norms(graph, training=False)
    on_cuda = [node for node in all_norms if fused and example(node).is_cuda]
    blocks = [swap for node in on_cuda for swap in _block(node)]
    swaps = [_forked(swap, blocks) for swap in blocks]
    for node in graph.find_nodes(op="call_function", target=torch.conv2d):
        if fused and example(node).is_cuda:
            swaps += _stem(node)
        swaps += _wide_convolution(node, methods)
    return swaps


def rewritten(trace: fx.GraphModule, swaps: Sequence[Swap]) -> fx.GraphModule:
    """A copy with these swaps made."""
    ending_at = {swap.nodes[-1]: swap for swap in swaps}
    replaced = {node for swap in swaps for node in swap.nodes}
    graph = fx.Graph()
    new: dict[fx.Node, fx.Node] = {}
    for_shortcuts: dict[fx.Node, fx.Node] = {}
    for node in trace.graph.nodes:
        if swap := ending_at.get(node):
            arguments = list(fx.map_arg(swap.arguments, new.__getitem__))
            if swap.family == "groups":
                arguments[1] = for_shortcuts.get(swap.arguments[1], arguments[1])
            values = graph.call_function(swap.function, tuple(arguments))
            new[node] = graph.call_function(operator.getitem, (values, 0))
            if swap.is_forked:
                for_shortcuts[node] = graph.call_function(operator.getitem, (values, 1))
        elif node not in replaced:
            new[node] = graph.node_copy(node, new.__getitem__)
    return fx.GraphModule(trace, graph)
