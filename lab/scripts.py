"""Another version or an edited copy of main.py, loaded beside this one."""

import argparse
import contextlib
import inspect
import io
import linecache
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import main

NEEDED = ("hyp", "settings", "settings_for", "select", "train", "source_hash")


def load(path: Path, option: str) -> ModuleType:
    """From its text, since a cached .pyc can miss an edit made within the same second."""
    with main.blame(f"{option} {path}"):
        if path.suffix != ".py":
            raise ValueError("its name does not end in .py")
        module = ModuleType(f"script_{len(sys.modules)}")
        module.__file__ = str(path.resolve())
        sys.modules[module.__name__] = module
        linecache.checkcache(module.__file__)  # its `source_hash` reads from that cache
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
        if missing := [name for name in NEEDED if not hasattr(module, name)]:
            raise ValueError(f"it has no {missing[0]}, so it is not a whole copy of main.py")
    return module


class Script:
    """A copy has classes of its own. This lets it take our data, and raise our errors."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.module: Any = main if path is None else load(Path(path), "the script")
        self.source_hash: str | None = self.module.source_hash()
        self._text = Path(path).read_bytes() if path else b""

    def keep_in(self, folder: Path) -> str:
        """Copy its text there under its hash, since the file will be edited again."""
        name = f"scripts/{self.source_hash}.py"
        (folder / name).parent.mkdir(exist_ok=True)
        main._write_whole(folder / name, self._text)
        return name

    def edited_settings(self, recipe: str) -> main.Hyp:
        """Those of `hyp`, or of this recipe, that it gives other values than main.py does."""
        edits: main.Hyp = {}
        for its, ours in [
            (self.module.hyp, main.hyp),
            (self.module.RECIPES.get(recipe, {}), main.RECIPES.get(recipe, {})),
        ]:
            edits |= {key: its[key] for key in its if key in main.hyp and its[key] != ours.get(key)}
        return edits

    def read(self, args: argparse.Namespace) -> main.Data:
        """The set as its own readers give it. Ours have said all that there is to say of it."""
        labels = {"labels": args.labels} if getattr(args, "labels", None) else {}
        if labels and "labels" not in inspect.signature(self.module.load_data).parameters:
            raise main.BadInput(f"{self.path} is from before --labels")
        with contextlib.redirect_stderr(io.StringIO()):
            return self.call("load_data", args.data, args.image_size, **labels)

    def call(self, function: str, *args: Any, **options: Any) -> Any:
        if self.module is main:
            return getattr(main, function)(*args, **options)
        try:
            return getattr(self.module, function)(*map(self._its_own, args), **options)
        except self.module.BadInput as error:
            raise main.BadInput(f"{self.path}: {error}") from error
        except self.module.Diverged as error:
            raise main.Diverged(str(error)) from error

    def _its_own(self, value: Any) -> Any:
        if not isinstance(value, main.Data):
            return value
        return value if hasattr(self.module, "_noted") else self.module.Data(*value)
