"""The workbench: it runs main.py, or an edited copy, faster, on other data and in experiments."""

from importlib import import_module
from typing import Any

from speedy_cifar.data.load import load_data
from speedy_cifar.data.pictures import read_picture
from speedy_cifar.data.selection import identify, select
from speedy_cifar.messages import BadInput, Diverged
from speedy_cifar.recipes.settings import settings
from speedy_cifar.runs.checkpoints import load_checkpoint, save_checkpoint
from speedy_cifar.runs.prediction import export, predict
from speedy_cifar.runs.records import summary
from speedy_cifar.runs.train import train

__all__ = ["BadInput", "Diverged", "SpeedyResNet", "export", "identify", "load_checkpoint"]
__all__ += ["load_data", "predict", "read_picture", "save_checkpoint", "select", "settings"]
__all__ += ["summary", "train"]


def __getattr__(name: str) -> Any:
    """The net is main.py's, and that is loaded only once it is wanted."""
    if name == "SpeedyResNet":
        return import_module("speedy_cifar.recipes.stock_net").SpeedyResNet
    raise AttributeError(f"module 'speedy_cifar' has no attribute {name!r}")
