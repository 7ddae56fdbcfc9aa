"""Finding and loading main.py, fast.py, or an edited copy of either."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import linecache
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.request import url2pathname

import torch

from speedy_cifar import code_hash, files_read
from speedy_cifar.code_hash import KERNELS, PACKAGE
from speedy_cifar.messages import BadInput, blame
from speedy_cifar.presets import RECIPES, SCRIPTS, Hyp

_NEEDED = "RECIPE hyp Data check_settings make_net predict".split()  # to load a checkpoint
_NEEDED_TO_TRAIN = "accelerated logits_of schedule speedrun train_steps warm_up".split()
_NEEDED_TO_TRAIN += ["with_changes"]
_BY_HASH: dict[str, "Script"] = {}  # every script that has trained or loaded a net in this process
_BY_PATH: dict[Path, "Script"] = {}


def _sources(folder: Path) -> dict[Path, bytes]:
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}


def _clones() -> list[Path]:
    """The clone that pip installed us from, and any that the user is working in."""
    places = [Path.cwd(), *Path.cwd().parents]
    for installed in importlib.metadata.distributions(name="speedy-cifar"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "dir_info" in origin:
            places.append(Path(url2pathname(origin["url"].removeprefix("file://"))))
    return [p for p in places if (p / "speedy_cifar/scripts.py").exists() and p != PACKAGE.parent]


@functools.cache
def _stock_folder() -> Path:
    """A wheel has the scripts inside the package. A clone has them beside it."""
    if not (PACKAGE / "main.py").exists():
        return PACKAGE.parent
    ours = _sources(PACKAGE)
    for clone in _clones():
        theirs = _sources(clone / PACKAGE.name)
        with contextlib.suppress(OSError):  # the scripts and the lab lie beside its package
            theirs |= {file: (clone / file).read_bytes() for file in ours.keys() - theirs.keys()}
        if theirs != ours or _sources(clone / KERNELS.name) != _sources(KERNELS):
            problem = f"the installed speedy-cifar differs from the clone in {clone}"
            raise BadInput(f"{problem}; run `pip install -e .` there, so that edits count")
    return PACKAGE


class Script:
    """A script's globals. They are looked up at each use, as a notebook may define them again."""

    def __init__(
        self,
        names: dict[str, Any],
        text: bytes | None,
        imported_after: Callable[[ModuleType], float] = lambda module: code_hash.STARTED_AT,
    ) -> None:
        """`text`, if it is known, is what was executed to make `names`."""
        _stock_folder()  # it refuses a stale install
        self.names, self.text = names, text
        path = Path(names.get("__file__") or "your notebook").resolve()
        self.file, self.folder = path.name, path.parent
        self.files: files_read.Hashes = {}  # the user's, that it has read so far
        self._imported: dict[str, ModuleType] = {}  # the user's modules that its runs have imported
        self._require(_NEEDED)
        if names["RECIPE"] not in SCRIPTS:
            raise BadInput(f"the RECIPE of {self.file} must stay {' or '.join(map(repr, SCRIPTS))}")
        self.modules = code_hash.own_modules(text, names) if text else []
        self.texts = [text, *(code_hash.executed_text(m, imported_after(m)) for m in self.modules)]

    def _require(self, names: list[str], purpose: str = "") -> None:
        if missing := [name for name in names if name not in self.names]:
            way_out = "make your edit again in a copy of today's main.py or fast.py"
            raise BadInput(f"{self.file} has no {missing[0]}{purpose}; {way_out}")

    def require_trainable(self) -> None:
        self._require(_NEEDED_TO_TRAIN, ", which the package needs to train")

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"the script has no {name}")
        return self.names[name]

    @functools.cached_property
    def source_hash(self) -> str:
        found = code_hash.hash_of(self.texts)
        self.answer_for(found)
        return found

    def answer_for(self, source_hash: str) -> None:
        """From now on, this script evaluates the nets whose records have that hash."""
        _BY_HASH[source_hash] = self

    @property
    def is_stock(self) -> bool:
        """Whether it is one of our two scripts, or an unedited copy."""
        ours = _stock_folder() / SCRIPTS[self.RECIPE]
        if self.names.get("__file__") and Path(self.names["__file__"]).resolve() == ours:
            return True
        its, stock = map(code_hash.syntax, (self.text or b"", ours.read_bytes()))
        return its == stock

    @contextlib.contextmanager
    def set_to(self, h: Hyp) -> Iterator[Hyp]:
        """Put settings into `hyp` for a while, as the script's own `main` does with its flags."""
        hyp, before = self.hyp, dict(self.hyp)
        try:
            hyp.update({key: h[key] for key in hyp if key in h})
            with self._own_imports():
                yield dict(hyp)
        finally:
            hyp.update(before)

    @contextlib.contextmanager
    def _own_imports(self) -> Iterator[None]:
        """It finds the modules beside it, and not those of another script with the same names."""
        if self.text is None or self.folder == PACKAGE:  # a notebook's or a wheel's has none
            yield
            return
        forgotten = _forget_modules()
        sys.modules.update(self.all_modules)
        earlier = set(sys.modules)
        try:
            with _first_on_the_path(self.folder):
                yield
        finally:
            self.adopt(sys.modules.keys() - earlier)
            sys.modules.update({n: m for n, m in forgotten.items() if n not in sys.modules})

    def adopt(self, imported: set[str]) -> None:
        """Keep the user's modules among these, which it has just imported."""
        for name in imported:
            if code_hash.is_own(sys.modules[name]) and not name.startswith(("speedy_", "lab.")):
                self._imported[name] = sys.modules[name]

    @property
    def all_modules(self) -> dict[str, ModuleType]:
        return {module.__name__: module for module in self.modules} | self._imported

    def could_repeat(self, record: dict[str, Any]) -> bool:
        """Whether a stored run was made by this code, with the same files and the same torch."""
        if record.get("source_hash") != self.source_hash:
            return False
        same_torch = record.get("versions", {}).get("torch") == torch.__version__
        return same_torch and files_read.are_unchanged(record.get("files", {}), self.folder)

    @contextlib.contextmanager
    def defining(self, **values: Any) -> Iterator[None]:
        """Define names of the script again for a while, as a later cell of a notebook would."""
        before = {name: self.names[name] for name in values if name in self.names}
        try:
            self.names.update({name: values[name] for name in before})
            yield
        finally:
            self.names.update(before)


def around(functions: dict[str, Any], owner: Any, *names: str) -> dict[str, Callable]:
    """For `defining`: the owner's methods of these names, each given the old function first."""
    present = [name for name in names if name in functions]
    return {name: functools.partial(getattr(owner, name), functions[name]) for name in present}


@contextlib.contextmanager
def _first_on_the_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _forget_modules() -> dict[str, ModuleType]:
    names = {name for script in _BY_PATH.values() for name in script.all_modules}
    return {name: sys.modules.pop(name) for name in names & sys.modules.keys()}


def _execute(path: Path, name: str) -> Script:
    """From its text, so that what is hashed is what runs. It finds the modules beside it."""
    text, started = path.read_bytes(), time.time()
    earlier = dict.fromkeys(sys.modules, code_hash.STARTED_AT)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    linecache.cache.pop(str(path), None)
    files: files_read.Hashes = {}
    with _first_on_the_path(path.parent), files_read.noted_in(files, path.parent):
        exec(compile(text, path, "exec"), vars(module))
        script = Script(vars(module), text, lambda own: earlier.get(own.__name__, started))
    script.files = files
    script.adopt(sys.modules.keys() - earlier)
    return script


@functools.cache
def _stock(recipe: str) -> Script:
    """Its module has the name that it has in a wheel, so that its nets unpickle anywhere."""
    path = _stock_folder() / SCRIPTS[recipe]
    if module := sys.modules.get(name := f"speedy_cifar.{path.stem}"):
        return Script(vars(module), None)
    return _execute(path, name)


def _from_file(path: Path) -> Script:
    """It is executed again whenever it, or a file of the user's that it has read, has changed."""
    if known := _BY_PATH.get(path):
        files = [path, *(Path(str(module.__file__)) for module in known.modules)]
        if [file.read_bytes() for file in files] == known.texts:
            if files_read.are_unchanged(known.files, known.folder):
                return known
    # Those modules may have changed, or another script may have its own of the same names.
    _forget_modules()
    if names := names_if_running(path):  # nobody saw what its modules read when it started
        for module in code_hash.own_modules(path.read_bytes(), names):
            sys.modules.pop(module.__name__, None)
    importlib.invalidate_caches()
    name = f"speedy_script_{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"
    _BY_PATH[path] = _execute(path, name)
    return _BY_PATH[path]


def names_if_running(path: Any) -> dict[str, Any] | None:
    """The globals of `__main__`, if that is this file."""
    names = vars(sys.modules["__main__"])
    file = names.get("__file__")
    return names if file and path and Path(file).resolve() == Path(path).resolve() else None


def script_of(given: Any = None) -> Script:
    """From a file's path, a module or its `globals()`; by default, our own main.py."""
    if given is None or isinstance(given, Script):
        return given or _stock("speedy")
    if isinstance(given, ModuleType | dict):
        return Script(given if isinstance(given, dict) else vars(given), None)
    with blame(f"the script {given}", "correct it"):
        names = names_if_running(given)
        if names and "get_ipython" in names:  # under `%run -i`, it may use the other cells' names
            return Script(names, None)
        return _from_file(Path(given).resolve())


def script_for(recipe: str | None, given: Any = None) -> tuple[str, Script]:
    """A recipe, which is by default the given script's own, and the script that runs it."""
    if recipe is None:
        script = script_of(given)
        return script.RECIPE, script
    if recipe not in RECIPES:
        raise BadInput(f"--recipe must be {' or '.join(map(repr, RECIPES))}, not {recipe!r}")
    needed = RECIPES[recipe].script
    script = _stock(needed) if given is None else script_of(given)
    if script.RECIPE != needed and not script.is_stock:
        problem = f"the recipe {recipe} is in {SCRIPTS[needed]}, so {script.file} would be ignored"
        raise BadInput(f"{problem}; make your edit in a copy of {SCRIPTS[needed]}")
    return recipe, script if script.RECIPE == needed else _stock(needed)


def known_script(record: dict[str, Any]) -> Script | None:
    """The script that made a record's net, if this process has trained or loaded that net."""
    return _BY_HASH.get(record.get("source_hash") or "")
