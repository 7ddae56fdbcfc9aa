"""The `speedy-cifar` command, and what the scripts hand over to."""

import argparse
import ast
import contextlib
import functools
import inspect
import io
import os
import re
import runpy
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from speedy_cifar import presets
from speedy_cifar.hyperparameters import defaults, flag, full_settings, other_home, refuse_idle
from speedy_cifar.lab import COMMANDS
from speedy_cifar.messages import BadInput, Diverged, Refusal, blame, escaped, say, show
from speedy_cifar.presets import RECIPES, Hyp
from speedy_cifar.runs.checkpoints import Start
from speedy_cifar.runs.device import PRECISIONS, choose_device
from speedy_cifar.runs.scoring import use_checkpoint
from speedy_cifar.runs.series import run_series
from speedy_cifar.scripts import Script, script_for, script_of

_EXAMPLES = """examples:
  speedy-cifar --runs 20 --out runs/speedy
  speedy-cifar --data my-photos --image-size 32 --mirror --save net.pt
  speedy-cifar --recipe fast --copy mine.py    # a script to edit, if you have no clone
  speedy-cifar sweep compare --set recipe=fast --b mine.py --runs 10
  speedy-cifar sweep exchange --set recipe=fast --b mine.py --epochs 8 12 16
  speedy-cifar report runs/study"""


class Parser(argparse.ArgumentParser):
    command: str | None = None  # as the user typed it, if that was not a file's name

    def __init__(self, **options: Any) -> None:
        options.setdefault("prog", self.command)
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def switch(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "on", "1")


def read_setting(text: str, default: Any) -> Any:
    """`text` as a value like `default`. If it is none it stays text, which `settings` refuses."""
    if isinstance(default, tuple | list) and default:
        items = [read_setting(part.strip(), default[0]) for part in text.strip("()[],").split(",")]
        alike = all(isinstance(item, str) == isinstance(default[0], str) for item in items)
        return type(default)(items) if alike else text
    readers: dict[type, list[Any]] = {str: [], bool: [switch]}
    for reader in readers.get(type(default), [ast.literal_eval, float]):
        with contextlib.suppress(ValueError, SyntaxError):
            return reader(text)
    return text


def _conflicts(given: list[str], overrides: Hyp) -> list[str]:
    """All of them at once, so that one correction is enough."""
    excluded = {
        "load": ["resume", "save", "start_from"],
        "predict": ["out"],
        "resume": ["start_from"],
    }
    needed = {"resume": "out", "predict": "load"}
    found = [
        f"{flag(a)} needs {flag(b)}" for a, b in needed.items() if a in given and b not in given
    ]
    for key, others in excluded.items():
        clashing = [other for other in others if other in given] + [*overrides] * (key == "load")
        if key in given and clashing:
            found.append(f"{flag(key)} does not go with {', '.join(map(flag, clashing))}")
    return found


def _add_options(parser: Parser, script: Script) -> None:
    """If a key of `hyp` has an option's name, the flag is the key's, as in the script alone."""

    def add(name: str, **how: Any) -> None:
        key = name.removeprefix("--").replace("-", "_")
        if key in defaults(script):
            parser.set_defaults(**{key: how.get("default", False if "action" in how else None)})
        else:
            parser.add_argument(name, **how)

    add("--data", metavar="PATH", help="a folder or file, cifar100 or demo; by default, CIFAR-10")
    add("--labels", metavar="NAME", help="the column or array that holds the labels, or folders")
    add("--image-size", type=int, default=0, metavar="N", help="resize the images to N x N")
    add("--recipe", choices=RECIPES, help="speedy and hlb run main.py, and the others fast.py")
    add("--runs", type=int, default=1, metavar="N", help="train N times, on seeds S, S+1, ...")
    add("--seed", type=int, default=0, metavar="S", help="the first run's seed")
    add("--device", default="auto", help="cuda, cuda:1, mps, cpu; by default the best")
    add("--precision", default="auto", choices=["auto", *PRECISIONS])
    add("--compile", action="store_true", help="use torch.compile in place of our kernels")
    add("--eval-every", type=int, metavar="N", help="epochs between the table's scores; 0 is none")
    add("--out", type=Path, metavar="DIR", help="append each finished run to DIR/results.jsonl")
    add("--resume", action="store_true", help="skip the seeds that --out has for these settings")
    add("--save", type=Path, metavar="FILE", help="write a checkpoint (one a seed with --runs)")
    add("--start-from", type=Path, metavar="FILE", help="fine-tune a checkpoint, by its settings")
    add("--copy", type=Path, metavar="FILE", help="write the recipe's script there, to edit")
    add("--load", type=Path, metavar="FILE", help="score a checkpoint on --data; no training")
    add("--predict", type=Path, nargs="+", metavar="PATH", help="label files or folders by --load")


def _add_settings(parser: Parser, script: Script) -> None:
    add = parser.add_argument_group(f"settings, with the defaults of {script.file}").add_argument
    source = (script.text or b"").decode() + inspect.getsource(presets)
    commented = re.findall(r'^    "(\w+)": .*  # (.*)', source, re.MULTILINE)
    reasons = dict(reversed(commented))  # a key's first comment says what it is
    for key, value in defaults(script).items():
        shown = f"{value:.4g}" if type(value) is float else value
        text, dest = f"{reasons.get(key, '')} ({shown})".replace("%", "%%"), f"hyp.{key}"
        if type(value) is bool:
            add(
                flag(key),
                dest=dest,
                type=switch,
                nargs="?",
                const=True,
                metavar="on|off",
                help=text,
            )
            add(flag(f"no_{key}"), dest=dest, action="store_const", const=False, help="turn it off")
        else:
            read = functools.partial(read_setting, default=value)
            add(flag(key), dest=dest, type=read, metavar=type(value).__name__.upper(), help=text)


def parse(argv: Sequence[str], given: Script) -> tuple[argparse.Namespace, Hyp]:
    """The options of the command, and the keys of `hyp` that it overrides."""
    # The recipe or a checkpoint chooses the script, and that script's keys are the other flags.
    first = Parser(allow_abbrev=False, add_help=False)
    _add_options(first, given)
    args, _ = first.parse_known_args(argv)
    start = None
    if args.start_from and not (args.load or args.resume):
        start = Start.of(args.start_from, args.recipe, given)
    recipe, script = (start.recipe, start.script) if start else script_for(args.recipe, given)

    commands = [f"  speedy-cifar {name:10}{what}" for name, what in COMMANDS.items()]
    text = "\n".join(["commands, each with its own --help:", *commands, "", _EXAMPLES])
    parser = Parser(
        usage="%(prog)s [options] [settings], to train to 94%% on CIFAR-10 or on other data",
        description=text,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # -1e-3 and -1,1 are values, not flags
    _add_options(parser, script)
    _add_settings(parser, script)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        key = re.sub("^--(no-)?|=.*", "", unknown[0]).replace("-", "_")
        way_out = other_home(key) or "see --help"
        raise BadInput(f"unrecognized arguments: {' '.join(unknown)}; {way_out}")
    overrides = {key: vars(args).pop(f"hyp.{key}") for key in defaults(script)}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    h = full_settings(recipe, script, overrides, start and start.settings)
    choose_device(args.device, args.precision, script)
    for key, least in (("runs", 1), ("seed", 0), ("eval_every", 0)):
        if not least <= (getattr(args, key) or 0) < 2**32:
            parser.error(f"{flag(key)} must be from {least} to {2**32 - 1}")
    options = [key for key, value in vars(args).items() if value != parser.get_default(key)]
    if conflicts := _conflicts(options, overrides):
        parser.error("; ".join(conflicts))
    refuse_idle(overrides, [h])
    args.recipe = args.recipe if args.load else recipe  # a checkpoint has its own
    args.script, args.given, args.start_from = script, given, start
    return args, overrides


class _Unbreakable:
    """An output that goes quiet, and does not raise, once its reader has gone (`| head`)."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


@contextlib.contextmanager
def unbreakable_output() -> Iterator[None]:
    out, err = (stream and _Unbreakable(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
        yield


def exit_status(command: Callable[[], None]) -> int:
    """Run a command: 0 when done, 1 for a failed run, 2 for bad input, 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may have any letters
    try:
        command()
    except KeyboardInterrupt:
        say("\nInterrupted. The runs that had finished are kept, if there is an --out.")
        return 130
    except (BadInput, Diverged, OSError) as error:
        say(f"error: {escaped(error)}")
        return 2 if isinstance(error, BadInput) else 1
    except (RuntimeError, MemoryError) as error:
        if not re.search("(?i)out of memory|allocate|MemoryError", repr(error)):
            raise
        say("error: out of memory; lower --batch-size (or --width, or --image-size)")
        return 1
    return 0


def _copy(script: Script, path: Path) -> None:
    with blame(f"--copy {path}"):
        if path.exists():
            raise Refusal("it exists, and may have your edits; choose another name")
        shutil.copyfile(script.names["__file__"], path)
    show(f"Wrote {path}, a copy of {script.file}. Edit it, and give it to python or to a sweep.")


def _run_in_the_lab(name: str, words: Sequence[str]) -> int:
    """It runs the very file that `python lab/NAME.py` does, and that ends by exiting."""
    sys.argv, Parser.command = [name, *words], f"speedy-cifar {name}"
    runpy.run_module(f"speedy_cifar.lab.{name}", run_name="__main__", alter_sys=True)
    return 0


def main(argv: Sequence[str] | None = None, script: Any = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] in COMMANDS and script is None:
        return _run_in_the_lab(words[0], words[1:])

    def command() -> None:
        args, overrides = parse(words, script_of(script))
        if args.copy:
            return _copy(args.script, args.copy)
        if args.load:
            return use_checkpoint(args)
        with unbreakable_output() if args.out or args.save else contextlib.nullcontext():
            run_series(args, overrides)

    return exit_status(command)
