"""What the script's loop is given for its net."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class StandIn:
    """It is the net in every way, except that calling it on images calls `forward`."""

    def __init__(self, net: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        vars(self).update(_net=net, _forward=forward)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and not options:
            return self._forward(inputs[0])
        return self._net(*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._net, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._net, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._net[index]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is one of the net itself."""
        return next, (iter([self._net]),)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._net)
