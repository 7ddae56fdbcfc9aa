"""This folder goes on PYTHONPATH, so that every Python process is simulated, children too."""

import importlib
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
mode = importlib.import_module(f"lab.simulator.{os.environ['SIM']}")
del sys.path[0]  # a lone script must not find the project through us
mode.start()
