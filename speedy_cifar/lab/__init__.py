"""What the lab's commands share. A wheel has the commands and the simulator in here too."""

from pathlib import Path

if not Path(__file__).with_name("sweep.py").exists():  # a clone has them in its own lab/
    __path__.append(str(Path(__file__).parents[2] / "lab"))

COMMANDS = {  # of `speedy-cifar`: each runs the file of that name
    "sweep": "compare settings or edited scripts, at equal cost too; search",
    "report": "make a page, figures and tables of all that a folder of runs holds",
    "estimate": "give a script's seconds and memory on a simulated A100",
    "simulate": "run any Python on that simulated A100",
    "bench": "time or profile a training step on this machine",
    "gpu": "check and time everything on an NVIDIA GPU, in ten minutes",
    "collect": "find the hard and the mislabelled images",
    "prune": "train without the easiest images",
    "dynamics": "record how each layer learns",
}
