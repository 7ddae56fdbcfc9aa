"""A net's twin: the same layers and weights, with the kernels wherever `forward` asks for them.

torch.fx reads the layers off `forward` itself, so an edit is either matched or left as it is.
"""

import operator
from typing import Any

import torch.nn.functional as F
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from speedy_cifar.speed.block import block
from speedy_cifar.speed.stem import stem


class _NoConstants(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, *_: Any, **__: Any) -> None:
        """A tensor that is computed during the trace, such as `torch.rand(1)`, would stay fixed."""
        raise ValueError(f"a trace would call {func.overloadpacket.__name__} only once")


def traced(net: nn.Module) -> fx.GraphModule:
    """It holds for the modes that the layers are in now."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # the filters are not whitened yet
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
    """BatchNorm and its activation, with any pool before them and any residual sum after."""
    activation = _only_user(norm)
    if not (_is_activation(activation, F.gelu, F.silu) and norm.args):
        return
    nodes, x, shortcut = [norm, activation], norm.args[0], None
    if pool := _is_pool(x) and _only_user(x) is norm:
        nodes, x = [x, *nodes], x.args[0]
    total = _only_user(activation)
    if total and total.target is operator.add and len(total.all_input_nodes) == 2:
        nodes.append(total)
        (shortcut,) = set(total.all_input_nodes) - {activation}
    with graph.inserting_before(norm):
        layer = graph.get_attr(norm.target)
    _replace(graph, nodes, block, layer, x, shortcut, pool, activation.target is F.gelu)


def fused(net: nn.Module) -> fx.GraphModule:
    twin = traced(net)
    for node in list(twin.graph.nodes):
        if node.op == "call_module" and type(twin.get_submodule(node.target)) is nn.BatchNorm2d:
            _fuse_block(twin.graph, node)
        elif node.target is F.conv2d and len(node.args) <= 3 and not node.kwargs:
            if _is_activation(gelu := _only_user(node), F.gelu):
                _replace(twin.graph, [node, gelu], stem, *node.args)
    twin.recompile()
    return twin
