"""`speedy_cifar.SpeedyResNet`: main.py's net as a recipe starts it, to build a model around."""

from typing import Any

from speedy_cifar.recipes.settings import stored_settings
from speedy_cifar.recipes.start import net_settings, restart
from speedy_cifar.scripts import Hyp, script_of

_Base: Any = script_of().SpeedyResNet


class _AnyStart(type):
    def __instancecheck__(cls, net: Any) -> bool:
        """The nets that `train` returns are of the script's own class."""
        return isinstance(net, _Base) if cls is SpeedyResNet else super().__instancecheck__(net)


class SpeedyResNet(_Base, metaclass=_AnyStart):
    def __init__(self, h: Hyp, channels: int = 3, classes: int = 10) -> None:
        h = stored_settings(h)
        super().__init__(net_settings(h, channels), channels, classes)
        restart(self, h)
