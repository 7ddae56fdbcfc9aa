"""Join the modules of speedy/ into main.py. With --check, only say whether it is up to date."""

import argparse
import ast
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _in(folder: str, names: str) -> list[str]:
    return [f"{folder}/{name}.py" for name in names.split()]


# A module may import only from those before it. The first of each part holds its heading.
OPENING = "speedy/__init__.py"
PARTS = [
    [
        *_in("speedy/recipe", "__init__ settings data augmentation network schedule optimizers"),
        *_in("speedy/recipe", "evaluation loop any_model"),
    ],
    [
        *_in("speedy/speed", "__init__ basics launch pool swaps muon resize graphs"),
        *_in("speedy/speed", "block_kernels block stem muon_kernels casts trials families run"),
    ],
    [
        *_in("speedy/data", "__init__ errors progress splits selection arrays split_names files"),
        "speedy_formats/_npy.py",  # a lone main.py needs it, and that package cannot import us
        *_in("speedy/data", "cifar npz pictures folders formats old_readings readings readers"),
        *_in("speedy/data", "download load"),
        *_in(
            "speedy/training", "__init__ checks device pieces hooks records checkpoints prediction"
        ),
        *_in("speedy/training", "train battery labelling scoring"),
        *_in("speedy", "released command"),
    ],
]


def _take_imports(file: str, earlier: list[str]) -> tuple[list[str], str]:
    """A module's imports from outside, one name each, and its text without any imports."""
    text = (ROOT / file).read_text(encoding="utf-8")
    lines, imports = text.splitlines(keepends=True), []
    for node in reversed(ast.parse(text, file).body):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        del lines[node.lineno - 1 : node.end_lineno]
        start = ast.unparse(node).partition("import ")[0]  # "from X ", or nothing
        for name in node.names:
            line = f"{start}import {ast.unparse(name)}"
            source = line.split()[1]
            if not source.startswith(("speedy", ".")):
                imports.append(line)
            elif not start or name.asname or source.replace(".", "/") + ".py" not in earlier:
                way_out = "import names, as they are, from a module that is joined before it"
                raise ValueError(f"{file} has `{line}`; {way_out}")
    return imports, "".join(lines)


def _ruff(text: str, *command: str) -> str:
    words = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", "main.py"]
    return subprocess.check_output(words, input=text, cwd=ROOT, encoding="utf-8")


def joined() -> str:
    """Each part opens with the imports that no part above it has, so it needs nothing below."""
    pieces = [(ROOT / OPENING).read_text(encoding="utf-8")]
    earlier: list[str] = []
    imported: set[str] = set()
    for part in PARTS:
        wanted, bodies = set(), []
        for file in part:
            imports, body = _take_imports(file, earlier)
            earlier.append(file)
            wanted.update(imports)
            bodies.append(body)
        heading, *modules = bodies
        pieces += [heading, "\n".join(sorted(wanted - imported)) + "\n", *modules]
        imported |= wanted
    return _ruff(_ruff("\n".join(pieces), "check", "--select=I", "--fix"), "format")


def build(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check, script = parser.parse_args(argv).check, ROOT / "main.py"
    try:
        text = joined()
    except (ValueError, SyntaxError) as error:
        parser.exit(2, f"error: {error}\n")
    if script.exists() and script.read_text(encoding="utf-8") == text:
        return
    if check:
        parser.exit(1, "error: main.py differs from speedy/; edit there, and run `make main.py`\n")
    if script.exists():  # it may hold somebody's edits
        script.replace(ROOT / "main.py.bak")
    script.write_text(text, encoding="utf-8", newline="\n")
    print("Built main.py; any earlier one is now main.py.bak")


if __name__ == "__main__":
    build()
