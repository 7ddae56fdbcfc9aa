"""The Python that a trace or a graph would freeze: it is either refused, or watched for a change.

A trace runs `forward` once and keeps only its tensor operations. So that code may do nothing else,
and every value that it reads must stay as it was.
"""

import builtins
import dis
import inspect
import itertools
import operator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = "torch", "math", "operator", "_operator"
_BUILTINS = """abs all any bool dict enumerate float int isinstance len list max min range reversed
    round sorted sum super tuple zip AssertionError TypeError ValueError""".split()
_CONSTANTS = bool | int | float | str | None | torch.dtype | torch.device | torch.memory_format
_EFFECTS = dict.fromkeys(["STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"], "stores a value")
_EFFECTS |= {"IMPORT_NAME": "imports a module", "WITH_EXCEPT_START": "has a `with` block"}
_ABSENT = object()
# What every layer has. Its mode is in a `Call`, and its tables are watched for themselves.
_BOOKKEEPING = vars(nn.Module()).keys()


def _is_stock(kind: type) -> bool:
    return kind is object or kind.__module__.startswith("torch.nn.modules.")


class Frozen:
    """Raises ValueError for a net, or a function in `names`, that cannot be replayed faithfully."""

    def __init__(self, net: nn.Module, names: Any = None, function: str = "") -> None:
        self.layers, self.weights = list(net.modules()), list(net.parameters())
        kinds = {kind for layer in self.layers for kind in type(layer).__mro__}
        self._kinds = [kind for kind in kinds if not _is_stock(kind)]
        self._values: list[tuple[Any, Any, Any]] = []  # a dict, a key and the value that it has
        self._sizes: list[tuple[str, Any, int]] = []  # a name, a list or dict, and its length
        self._seen: set[Any] = set()
        for table in [vars(nn.modules.module), *map(vars, self.layers)]:
            for name, value in table.items():
                if name.endswith("_hooks") and "state_dict" not in name:
                    if value:
                        raise ValueError("the net has a hook")
                    self._sizes.append(("a hook", value, 0))
        for layer in self.layers:
            self._watch_layer(layer)
        self._follow("forward")
        if function:
            self._read(names, function)
        # Every step looks at all of this, so it is laid out for loops that run in C.
        self._tables, self._keys, self._expected = zip(*self._values, strict=True)
        _, self._containers, self._lengths = zip(*self._sizes, strict=True)
        self._tensors = *self.weights, *net.buffers()
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        if tuple(map(len, self._containers)) != self._lengths:
            return next(name for name, items, length in self._sizes if len(items) != length)
        try:
            now = list(map(operator.getitem, self._tables, self._keys))
        except KeyError as missing:
            return str(missing)
        differences = map(operator.is_not, now, self._expected)
        for key in itertools.compress(self._keys, differences):
            return str(key)
        return None if list(map(Tensor.data_ptr, self._tensors)) == self._addresses else "a tensor"

    def _watch(self, table: Any, name: str, unwatched: Any = ()) -> None:
        keys = range(len(table)) if isinstance(table, list) else table.keys() - unwatched
        self._values += [(table, key, table[key]) for key in keys]
        self._sizes.append((name, table, len(table)))

    def _watch_layer(self, layer: nn.Module) -> None:
        for table in (vars(layer), layer._parameters, layer._buffers, layer._modules):
            self._watch(table, f"an attribute of {type(layer).__name__}", _BOOKKEEPING)
        for name, value in vars(layer).items():
            if callable(value):
                self._visit(name, value)

    def _follow(self, name: str) -> None:
        """An attribute that the code reads. It may be that of any layer, or of its class."""
        if name not in self._seen and name != "training":
            self._seen.add(name)
            for table in map(vars, self.layers + self._kinds):
                if name in table:
                    self._read(table, name)

    def _read(self, table: Any, name: str) -> None:
        self._values.append((table, name, table[name]))
        self._visit(name, table[name])

    def _visit(self, name: str, value: Any) -> None:
        owner = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        of_a_library = inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if of_a_library and str(owner).partition(".")[0] in _LIBRARIES:
            return
        if isinstance(value, dict | list):
            self._watch(value, name)
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._visit(name, item)
        elif inspect.isfunction(value):
            self._visit_code(value.__code__, value.__globals__)
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            if any(isinstance(item, _CONSTANTS) for item in held):  # `nonlocal` could change it
                raise ValueError(f"{value.__name__} reads a variable of an enclosing function")
            for item in (*held, value.__defaults__, value.__kwdefaults__):
                self._visit(name, item)
        elif not any(value is known for known in self.layers + self._kinds):
            raise ValueError(f"it uses {name}")

    def _visit_code(self, code: CodeType, names: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in _EFFECTS:
                raise ValueError(f"{code.co_qualname} {_EFFECTS[instruction.opname]}")
            if instruction.opname == "LOAD_GLOBAL" and name in names:
                self._read(names, name)
            elif instruction.opname == "LOAD_GLOBAL" and name not in _BUILTINS:
                self._visit(name, getattr(builtins, name, _ABSENT))
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                self._follow(name)
            elif isinstance(name, CodeType):  # a lambda or a comprehension
                self._visit_code(name, names)
