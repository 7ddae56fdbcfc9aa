"""All that only a GPU can show, in ten minutes: the scripts as typed, tests, profiles and means.

It needs no network, and only requirements.txt, Triton and pytest. See docs/gpu.md.
"""

import argparse
import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
IN_A_CLONE = (ROOT / "speedy_cifar").is_dir()
if IN_A_CLONE:  # on a rented GPU it must run at once, with nothing installed
    sys.path.insert(0, str(ROOT))

from speedy_cifar.lab.simulator import build

from speedy_cifar import BadInput, load_data
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import flag
from speedy_cifar.lab import common, timing
from speedy_cifar.messages import escaped, say, show
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.device import PRECISIONS, choose_device, prepare
from speedy_cifar.runs.records import append_result, read_results
from speedy_cifar.runs.series import check_writable
from speedy_cifar.scripts import Script, script_of

_RESULT = re.compile(r"Accuracy (\S+)%, in (\S+) s with TTA(?: and (\S+) s without)?")
_ALONE = """import runpy, sys
sys.modules.update(speedy_cifar=None, speedy_kernels=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")"""
_TO_SIMULATE = 60  # seconds at most, after the parts, for all the simulated times at once


class _Part(NamedTuple):
    name: str
    seconds: float | None  # at most; a series of runs has None, and shares whatever is left
    words: list[Any]  # for Python
    is_timed: bool = False  # whether it prints a result, which the simulator can then estimate


def _flags(changes: Hyp) -> Iterator[str]:
    for key, value in changes.items():
        if isinstance(value, bool):
            yield flag(key if value else f"no_{key}")
        else:
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
            yield f"{flag(key)}={text}"


def _parts(args: argparse.Namespace, scripts: dict[str, Script], changes: Hyp) -> list[_Part]:
    """Each is a command that a user could type. The first pays for building the kernels."""
    data, seed = ["--data", args.data], ["--seed", args.seed]
    where = [] if args.device == "cuda" else ["--device", args.device]
    where += [] if args.precision == "auto" else ["--precision", args.precision]
    typed = {}
    for recipe, script in scripts.items():
        preset = [] if recipe == script.RECIPE else ["--recipe", recipe]
        typed[recipe] = [script.names["__file__"], *preset, *data, *where, *_flags(changes)]

    parts = [_Part(f"{name} as typed", 70, [*words, *seed], True) for name, words in typed.items()]
    if importlib.util.find_spec("airbench") and args.device == "cuda":
        peer = ["-m", "speedy_cifar.lab.peer", "airbench94", "--runs", 3, *data, *seed]
        parts += [_Part("airbench94", 50, peer, True)]
    elif args.device == "cuda":
        say("To time airbench too: pip install airbench")
    for name, script in scripts.items():
        if name == script.RECIPE and args.device == "cuda" and changes.keys() <= script.hyp.keys():
            parts += [_Part(f"{name} alone", 40, ["-c", _ALONE, *typed[name], *seed], True)]
    quick = ["-m", "not cifar and not slow"]
    if IN_A_CLONE:
        parts += [_Part("tests", 150, ["-m", "pytest", "-q", ROOT / "tests/cuda", *quick])]
    bench = ["-m", "speedy_cifar.lab.bench", "--rounds", 0, "--profile", args.out, *data, *where]
    bench += ["--recipes", *scripts, *["--set"] * bool(args.set), *args.set]
    parts += [_Part("profile", 50, bench)]
    series = ["--seed", args.seed + 1, "--runs", args.runs, "--eval-every", 0]
    return parts + [_Part(f"{name} runs", None, [*words, *series]) for name, words in typed.items()]


def _execute(words: list[Any], seconds: float, env: Any = os.environ) -> tuple[str, str]:
    """In a process of its own, since a CUDA error spoils its process and a hang never ends."""
    command = [sys.executable, "-u", *map(str, words)]
    paths = filter(None, [env.get("PYTHONPATH"), str(ROOT) if IN_A_CLONE else None])
    how: Any = {"env": {**env, "PYTHONPATH": os.pathsep.join(paths)}}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            status = subprocess.call(command, stdout=output, stderr=output, timeout=seconds, **how)
            outcome = "failed" if status else "done"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        output.seek(0)
        return outcome, output.read()


def _results(output: str) -> list[dict[str, float]]:
    found = []
    for accuracy, seconds, training in _RESULT.findall(output):
        found.append({"accuracy": round(float(accuracy) / 100, 4), "seconds": float(seconds)})
        found[-1] |= {"train_seconds": float(training)} if training else {}
    return found


def _attempt(part: _Part, seconds: float, seed: int) -> tuple[str, list[dict[str, Any]]]:
    """Its outcome, and the figures of its runs."""
    if part.seconds is None:  # it goes on until it is stopped, and keeps each finished run
        with tempfile.TemporaryDirectory() as out:
            outcome, output = _execute([*part.words, "--out", out], seconds)
            runs = read_results(Path(out, "results.jsonl"))
        show(*[output] * (outcome == "failed"), f"{len(runs)} runs")
        return "done" if runs and outcome == "out of time" else outcome, runs
    started = time.time()
    outcome, output = _execute(part.words, seconds)
    show(output)
    runs = [{"seed": seed + i} | run for i, run in enumerate(_results(output) * part.is_timed)]
    if len(runs) == 1:
        runs[0]["prompt_seconds"] = time.time() - started
    return outcome, runs


def _simulate(parts: list[_Part]) -> dict[str, float]:
    """The same commands on the simulated A100, by their names. No GPU is needed any longer."""
    if obstacle := build.obstacle():
        say(f"There are no simulated times, as {obstacle}.")
        return {}
    environment = build.environment("clock") | {"OMP_NUM_THREADS": "1"}

    def results(part: _Part) -> list[dict[str, float]]:
        return _results(_execute(part.words, _TO_SIMULATE, env=environment)[1])

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        found = zip(parts, threads.map(results, parts), strict=True)
        return {part.name: runs[0]["seconds"] for part, runs in found if runs}


def _readable_data(path: str | None, spare: Path) -> tuple[str, str]:
    """Its path and name. Without CIFAR-10, that is noise in the layout of its binary version."""
    try:
        name = load_data(path).name  # this downloads it, if need be
    except BadInput as error:
        if path:
            raise
        say(f"Timing on noise of CIFAR-10's size, so accuracies mean nothing: {error}")
        for batch in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
            records = torch.randint(256, (10_000, 3073), dtype=torch.uint8)
            records[:, 0] %= 10
            records.numpy().tofile(spare / f"{batch}.bin")
        return str(spare), "noise (not CIFAR-10)"
    return path or str(script_of().find_cifar10() or "cifar10"), name


def _get_ready(args: argparse.Namespace, spare: Path) -> tuple[str, dict[str, str]]:
    """Check the device and the data. Returns the data's path, and what every figure is of."""
    device, precision = choose_device(args.device, args.precision)
    path, name = _readable_data(args.data, spare)
    torch_version = str(torch.__version__)
    return path, dict(data=name, device=prepare(device), precision=precision, torch=torch_version)


def _table(lines: list[dict[str, Any]]) -> list[list[str]]:
    heads = "part", "outcome", "s with TTA", "simulated A100", "accuracy", "prompt to result"
    rows = [[*heads, "notes"]]
    for end in (line for line in lines if "outcome" in line):
        runs = [line for line in lines if line["part"] == end["part"] and "accuracy" in line]
        times = timing.mean_and_spread([timing.seconds(run) for run in runs], ".3f")
        scores = timing.mean_and_spread([100 * run["accuracy"] for run in runs], ".2f")
        estimates = [line["simulated_seconds"] for line in lines if _estimates(line, end["part"])]
        estimate = " ".join(f"{seconds:.2f}" for seconds in estimates)
        prompt = " ".join(f"{r['prompt_seconds']:.1f} s" for r in runs if "prompt_seconds" in r)
        notes = " ".join({note: None for run in runs for note in run.get("notes", ())})
        rows.append([end["part"], end["outcome"], times, estimate, scores, prompt, notes])
    return rows


def _estimates(line: dict[str, Any], part: str) -> bool:
    """A series has the estimate of the single run as typed."""
    return "simulated_seconds" in line and line["part"] == part.replace(" runs", " as typed")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    usual = os.environ.get("CIFAR10_DIR") or None
    add("--data", default=usual, metavar="PATH", help="as for main.py")
    add("--device", default="cuda", help="as for main.py")
    add("--precision", default="auto", choices=["auto", *PRECISIONS])
    add("--recipes", nargs="+", choices=RECIPES, help="by default, speedy and fast")
    add("--set", **common.ADDS_UP, metavar="KEY=VALUE", help=common.SET_HELP)
    add("--seed", type=common.at_least(0, 2**31), default=0, help="the first seed")
    add("--runs", type=common.at_least(1), default=200, help="of each series, if they fit")
    add("--only", nargs="+", metavar="WORD", help="only the parts whose names have one of these")
    add("--seconds", type=common.at_least(1), default=520, help="for all the parts together")
    add("--out", type=Path, default=Path("runs/gpu"), metavar="DIR")
    return parser.parse_args(argv)


def _chosen_parts(args: argparse.Namespace) -> list[_Part]:
    scripts, changes = common.scripts_and_changes(args.set, args.recipes, timing.USUAL_RECIPES)
    parts = _parts(args, scripts, changes)
    parts = [part for part in parts if any(word in part.name for word in args.only or [""])]
    if not parts:
        raise BadInput("--only matches no part; try typed, alone, tests, profile or runs")
    return parts


def gpu(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    deadline = time.monotonic() + args.seconds
    common.scripts_and_changes(args.set, args.recipes, timing.USUAL_RECIPES)  # refuse these early
    check_writable("--out", figures := args.out / "figures.jsonl")
    lines: list[dict[str, Any]] = []

    def save(part: str, line: dict[str, Any]) -> None:
        lines.append({"format": common.FORMAT, "part": part} | line)
        append_result(figures, lines[-1])

    with tempfile.TemporaryDirectory() as spare:
        # A GPU in exclusive mode would let no part in if this process had a CUDA context.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            args.data, facts = child.submit(_get_ready, args, Path(spare)).result()
        parts = _chosen_parts(args)
        for i, part in enumerate(parts):
            left = max(0, deadline - time.monotonic())
            seconds = left / len(parts[i:]) if part.seconds is None else min(left, part.seconds)
            print(f"== {part.name}, in at most {seconds:.0f} s", flush=True)
            outcome, runs = _attempt(part, seconds, args.seed)
            for run in runs:
                save(part.name, facts | {"set": args.set} | run)
            save(part.name, {"outcome": outcome})
        timed = [part for part in parts if part.is_timed and args.device == "cuda"]
        for name, seconds in (_simulate(timed) if timed else {}).items():
            save(name, {"simulated_seconds": seconds})
    heading = "{data} | {device} | {precision} | torch {torch}".format(**facts)
    print("", escaped(heading), common.as_text(_table(lines)), f"Saved in {figures}", sep="\n")
    if lost := [line["part"] for line in lines if line.get("outcome", "done") != "done"]:
        raise OSError(f"{', '.join(lost)} did not finish; see above, and repeat with --only")


if __name__ == "__main__":
    common.run_command(gpu)
