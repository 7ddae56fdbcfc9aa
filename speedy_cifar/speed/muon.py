"""fast.py's Muon in one graph: two Triton kernels, and its own `orthogonalise` between them."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speedy_cifar.speed.check import require_equal
from speedy_cifar.speed.frozen import Frozen
from speedy_cifar.speed.graphs import Pool
from speedy_cifar.speed.launch import launch_kernel, tl

_AT_ONCE = 4  # weights a launch: the widest stack of the recipes
_MUON_BLOCK = 512  # values of a filter that one program takes
_SETTINGS = "lr", "momentum", "weight_decay"  # the kernels read these from the device


def tl_chosen(tensors: tl.tuple) -> tl.tensor:
    """This program's one of the launch's tensors."""
    chosen = tensors[0]
    for k in tl.static_range(1, len(tensors)):
        if tl.program_id(2) == k:
            chosen = tensors[k]
    return chosen


def tl_places(shapes: tl.tensor, eights: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where this program's values lie in its weight and in the stack, and which exist in each."""
    row, which = tl.program_id(0), tl.program_id(2)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = tl.load(shapes + 2 * which), 8 * tl.load(shapes + 2 * which + 1)
    slot = (which * tl.num_programs(0) + row) * (8 * eights) + col
    live = col < tl.where(row < rows, columns, 0)  # a row of padding has no columns
    return row * columns + col, live, slot, col < 8 * eights


def _gather_momentum(
    grads: tl.tuple,
    velocities: tl.tuple,
    settings: tl.tensor,
    stack: tl.tensor,  # (weights, rows, 8 * eights)
    shapes: tl.tensor,  # (weights, 2): each one's own rows and eights
    eights: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Nesterov's update goes into the stack, with zeros round it."""
    place, live, slot, in_stack = tl_places(shapes, eights, BLOCK)
    momentum = tl.load(settings + 1)
    grad = tl.load(tl_chosen(grads) + place, live, 0.0)
    velocity = tl_chosen(velocities) + place
    faster = momentum * tl.load(velocity, live, 0.0) + grad
    tl.store(velocity, faster, live)
    tl.store(stack + slot, grad + momentum * faster, in_stack)


def _apply_update(
    weights: tl.tuple,
    settings: tl.tensor,
    stack: tl.tensor,
    shapes: tl.tensor,
    eights: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    place, live, slot, _ = tl_places(shapes, eights, BLOCK)
    lr, decay = tl.load(settings), tl.load(settings + 2)
    weight = tl_chosen(weights) + place
    moved = tl.load(weight, live) - lr * tl.load(stack + slot, live).to(tl.float32)
    tl.store(weight, moved * (1 - lr * decay), live)


def _plain_step(self: Any) -> None:
    # This is never run. It is what the kernels compute, for `_step_of` to compare with.
    (group,) = self.param_groups
    for weight in group["params"]:
        if weight.grad is not None:
            velocity = self.state[weight]["momentum_buffer"]
            velocity.mul_(group["momentum"]).add_(weight.grad)
            update = weight.grad + group["momentum"] * velocity
            update = orthogonalise(update.flatten(1)[None], self.dtype)  # type: ignore[name-defined]  # noqa: F821
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])


def _step_of(muon: Any) -> Any:
    """Its class's `step`, which must be what the kernels compute, statement for statement.

    No trial could show that: an edit may matter only late in a run, or only for large gradients.
    """
    step = inspect.unwrap(type(muon).step, stop=lambda f: "torch." not in f.__globals__["__name__"])
    ours, theirs = _plain_step.__code__, step.__code__
    parts = "co_code", "co_consts", "co_names"
    if "step" in vars(muon) or any(getattr(ours, part) != getattr(theirs, part) for part in parts):
        raise ValueError("Muon's step has been edited")
    return step


def _velocities(muon: Any) -> dict[Tensor, Tensor]:
    """By weight. `load_state_dict` puts new tensors in their place."""
    return {w: muon.state[w]["momentum_buffer"] for w in muon.param_groups[0]["params"]}


class _Stack:
    """Weights whose updates are orthogonalised together. Padding with zeros changes no result."""

    def __init__(self, weights: list[Tensor], velocities: dict[Tensor, Tensor]) -> None:
        self.weights, self.velocities = weights, [velocities[weight] for weight in weights]
        self.grads = [torch.zeros_like(weight) for weight in weights]  # a graph binds addresses
        shapes = [(len(weight), weight[0].numel() // 8) for weight in weights]
        rows, eights = map(max, zip(*shapes, strict=True))
        self.updates = weights[0].new_zeros(len(weights), rows, 8 * eights)
        self.shapes = torch.tensor(shapes, dtype=torch.int32, device=weights[0].device)

    def launch(self, kernel: Any, lists: list[list[Tensor]], settings: Tensor, stack: Any) -> None:
        """A short stack repeats its first tensor, so that one build serves every length."""
        tensors = [(*each, *[each[0]] * _AT_ONCE)[:_AT_ONCE] for each in lists]
        grid = stack.shape[1], math.ceil(stack.shape[2] / _MUON_BLOCK), len(stack)
        layout = stack, self.shapes, stack.shape[2] // 8, _MUON_BLOCK
        launch_kernel(kernel, grid, *tensors, settings, *layout)


def _suits(tensor: Tensor) -> bool:
    """All are in one layout, so that a filter's values lie in the same order in each."""
    laid_out = tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.dtype == torch.float32 and laid_out and tensor[0].numel() % 8 == 0


class MuonStep:
    """Takes the place of a Muon's `step`. Raises if it cannot, or if their steps differ."""

    def __init__(self, muon: Any, graphed: bool) -> None:
        self.muon, self.plain, self.names = muon, muon.step, _step_of(muon).__globals__
        self.velocities = _velocities(muon)
        self.weights = list(self.velocities)
        if not all(map(_suits, [*self.weights, *self.velocities.values()])):
            raise ValueError("a convolution's inputs are not a multiple of 8")
        self.frozen = Frozen(nn.ParameterList(self.weights), self.names, "orthogonalise")
        self.held = self._held()
        # The widest go apart from the rest, so that there is little padding.
        widest = max(map(len, self.weights))
        narrow = [weight for weight in self.weights if len(weight) < widest]
        wide = [weight for weight in self.weights if len(weight) == widest]
        parts = [ws[i : i + _AT_ONCE] for ws in (narrow, wide) for i in range(0, len(ws), _AT_ONCE)]
        self.stacks = [_Stack(weights, self.velocities) for weights in parts]
        self.weights = [weight for stack in self.stacks for weight in stack.weights]
        self.grads = [grad for stack in self.stacks for grad in stack.grads]
        self.settings = self.weights[0].new_zeros(len(_SETTINGS))
        self.uploaded = [0.0] * len(_SETTINGS)
        self.work, self.steps_taken = self._work, 0
        with self._undone():
            self._work()  # lazy set-up must happen before the capture
            if graphed:
                self.work, _ = Pool().capture(self._work)
        require_equal(self._trial(self), self._trial(self.plain), muon.dtype, "their step")
        self.steps_taken = 0

    def _held(self) -> list[Any]:
        """All else that the graph depends on. A step with a hook is left to the script."""
        muon = self.muon
        hooks = len(muon._optimizer_step_pre_hooks) + len(muon._optimizer_step_post_hooks)
        return [hooks, muon.dtype, len(muon.param_groups), *map(id, _velocities(muon).values())]

    @torch.no_grad()
    def _work(self) -> None:
        for stack in self.stacks:
            lists = [stack.grads, stack.velocities]
            stack.launch(_gather_momentum, lists, self.settings, stack.updates)
            updates = self.names["orthogonalise"](stack.updates, self.muon.dtype)
            stack.launch(_apply_update, [stack.weights], self.settings, updates.contiguous())

    def __call__(self) -> None:
        grads: list[Any] = [weight.grad for weight in self.weights]
        is_usual = self.held == self._held() and not self.held[0] and not self.frozen.changed()
        if not is_usual or any(grad is None for grad in grads):
            return self.plain()
        torch._foreach_copy_(self.grads, grads)
        for place, key in enumerate(_SETTINGS):
            if (value := self.muon.param_groups[0][key]) != self.uploaded[place]:
                self.settings[place].fill_(value)
                self.uploaded[place] = value
        self.work()
        self.steps_taken += 1

    @contextlib.contextmanager
    def _undone(self) -> Iterator[Callable[[], list[Tensor]]]:
        """Yields a function that gives how far the weights and the momentum have moved."""
        state = [tensor.detach() for tensor in (*self.weights, *self.velocities.values())]
        before = [tensor.clone() for tensor in state]
        try:
            yield lambda: list(map(torch.sub, state, before))
        finally:
            torch._foreach_copy_(state, before)
            self.muon.zero_grad()

    def _trial(self, step: Callable[[], None]) -> list[Tensor]:
        """The moves of two steps on noise."""
        torch.manual_seed(0)
        with self._undone() as moves:
            for _ in range(2):
                for weight in self.weights:
                    weight.grad = torch.randn_like(weight)
                step()
            return moves()
