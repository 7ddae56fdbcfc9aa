"""A net's trace: the same layers and weights, with the kernels wherever `forward` asks for them.

torch.fx reads the layers off `forward` itself, so an edit is either matched or left as it is.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from speedy_cifar.speed.block import block
from speedy_cifar.speed.stem import folded, stem


class _NoConstants(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, *_: Any, **__: Any) -> None:
        """A tensor that is computed during the trace, such as `torch.rand(1)`, would stay fixed."""
        raise ValueError(f"a trace would call {func.overloadpacket.__name__} only once")


def traced(net: nn.Module) -> fx.GraphModule:
    """It holds for the modes that the layers are in now."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # or they would be folded into constants
    with _NoConstants():
        graph = tracer.trace(net)
    return fx.GraphModule(net, graph)


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _is_activation(node: Any, *functions: Any) -> bool:
    usual = node and len(node.args) == 1 and node.kwargs in ({}, {"inplace": False})
    return bool(usual) and node.target in functions


def _is_pool(node: Any) -> bool:
    usual = dict(stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False)
    return node.target is F.max_pool2d and node.args[1:] == (2,) and node.kwargs == usual


def _replace(graph: fx.Graph, nodes: list[fx.Node], function: Any, *arguments: Any) -> None:
    with graph.inserting_before(nodes[-1]):
        nodes[-1].replace_all_uses_with(graph.call_function(function, arguments))
    for node in reversed(nodes):
        graph.erase_node(node)


def _fuse_block(graph: fx.Graph, norm: Any) -> None:
    """BatchNorm with any pool before it, and then its activation, a residual sum, or both."""
    nodes, activation, shortcut = [norm], "identity", None
    after: Any = _only_user(norm)
    if _is_activation(after, F.gelu, F.silu):
        nodes.append(after)
        activation = after.target.__name__
    total = _only_user(nodes[-1])
    if total and total.target is operator.add and len(total.all_input_nodes) == 2:
        (shortcut,) = set(total.all_input_nodes) - {nodes[-1]}
        nodes.append(total)
    if len(nodes) == 1 or not norm.args:  # BatchNorm alone has no pass to spare
        return
    x = norm.args[0]
    if pool := _is_pool(x) and _only_user(x) is norm:
        nodes, x = [x, *nodes], x.args[0]
    with graph.inserting_before(norm):
        layer = graph.get_attr(norm.target)
    _replace(graph, nodes, block, layer, x, shortcut, pool, activation)


def _is_convolution(net: nn.Module, node: Any, side: int) -> bool:
    """A plain one, without padding."""
    if not (node and node.op == "call_module" and len(node.args) == 1):
        return False
    layer: Any = net.get_submodule(node.target)
    if type(layer) is not nn.Conv2d:
        return False
    plain = layer.stride == layer.dilation == (1, 1) and layer.groups == 1
    return plain and layer.kernel_size == (side, side) and layer.padding == (0, 0)


def _fuse_stem(net: fx.GraphModule, whitening: Any) -> None:
    """A 2x2 convolution and its GELU, with any 1x1 convolution between them."""
    nodes = [whitening]
    has_no_bias = net.get_submodule(whitening.target).bias is None
    if has_no_bias and _is_convolution(net, projection := _only_user(whitening), side=1):
        nodes.append(projection)
    if not _is_activation(gelu := _only_user(nodes[-1]), F.gelu):
        return
    with net.graph.inserting_before(whitening):
        filters, *more = (net.graph.get_attr(f"{node.target}.weight") for node in nodes)
        filters = net.graph.call_function(folded, (filters, *more)) if more else filters
        has_bias = net.get_submodule(nodes[-1].target).bias is not None
        bias = net.graph.get_attr(f"{nodes[-1].target}.bias") if has_bias else None
    _replace(net.graph, [*nodes, gelu], stem, whitening.args[0], filters, bias)


def fused(net: nn.Module, families: Collection[str]) -> fx.GraphModule:
    """With the kernels of these families: "groups", "stem" or both."""
    trace = traced(net)
    for node in [node for node in trace.graph.nodes if node.op == "call_module"]:
        if "groups" in families and type(trace.get_submodule(node.target)) is nn.BatchNorm2d:
            _fuse_block(trace.graph, node)
        elif "stem" in families and _is_convolution(trace, node, side=2):
            _fuse_stem(trace, node)
    trace.recompile()
    return trace
