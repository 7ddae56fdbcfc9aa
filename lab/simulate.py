"""Run Python on a simulated A100. See docs/simulator.md.

python lab/simulate.py clock main.py                    # how long would it take?
python lab/simulate.py values -m pytest tests/cuda      # is it right?
"""

import argparse
import os
import sys

from speedy_cifar.lab.simulator import build


def simulate() -> None:
    parser = argparse.ArgumentParser(description="Run Python on a simulated A100.")
    what = "clock estimates the seconds at full size; values does the arithmetic, slowly"
    parser.add_argument("mode", choices=["clock", "values"], help=what)
    parser.add_argument("words", nargs=argparse.REMAINDER, help="as for python")
    args = parser.parse_args()
    if obstacle := build.obstacle():
        parser.exit(2, f"error: {obstacle}\n")
    os.execve(sys.executable, [sys.executable, *args.words], build.environment(args.mode))


if __name__ == "__main__":
    simulate()
