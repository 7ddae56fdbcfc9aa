"""The workbench: it runs main.py, fast.py or an edited copy on other data, and in experiments."""

from pathlib import Path
from typing import Any

from speedy_cifar.data.load import load_data
from speedy_cifar.data.pictures import read_picture
from speedy_cifar.data.selection import identify, select
from speedy_cifar.hyperparameters import settings
from speedy_cifar.messages import BadInput, Diverged
from speedy_cifar.runs.checkpoints import load_checkpoint, save_checkpoint
from speedy_cifar.runs.prediction import export, predict
from speedy_cifar.runs.summaries import summary
from speedy_cifar.runs.train import train
from speedy_cifar.scripts import script_of

__all__ = ["BadInput", "Diverged", "SpeedyResNet", "export", "identify", "load_checkpoint"]
__all__ += ["load_data", "predict", "read_picture", "save_checkpoint", "select", "settings"]
__all__ += ["summary", "train"]

# A wheel has the scripts as `speedy_cifar.main` and `speedy_cifar.fast`. So must a clone.
if not Path(__file__).with_name("main.py").exists():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> Any:
    """The net is main.py's, and that is loaded only once it is wanted."""
    if name == "SpeedyResNet":
        return script_of().SpeedyResNet
    raise AttributeError(f"module 'speedy_cifar' has no attribute {name!r}")
