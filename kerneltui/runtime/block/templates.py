"""A template is a Python value with its tensors taken out, as a literal. `describe` makes one; here it is used.

None, a bool, an int or a str stands for itself. Anything else is a tuple that starts with its kind:

    ("tensor", n)                  the nth tensor           ("size", n, axis, offset)   an int that follows its shape
    ("again", n)                   the nth list, dictionary or object that was met
    ("own list" | "own dict", x)   a cache's entries, of which a layer sees only the one at its index
    ("index",)                     that index               ("device",)                 that of the call

`build` is plain Python, so that torch.compile can trace it. `matching` goes the other way.
"""

import functools
import sys
import weakref
from collections import OrderedDict
from typing import Any

import torch

Template = Any
ABSENT = ("absent",)
OWN = ("own",)  # as the key of an update
SEQUENCES: dict[str, type] = {"tuple": tuple, "shape": torch.Size, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict}
_resolved: dict[str, Any] = {}


def resolve(name: str) -> Any:
    """The class or function of a name such as "torch.nn:Linear"."""
    if name not in _resolved:
        module, _, path = name.partition(":")
        # An export gives its files an `__import__` of their own, which finds its copy of the user's code.
        _resolved[name] = functools.reduce(getattr, path.split("."), __import__(module, None, None, ["__name__"]))
    return _resolved[name]


class Scope:
    """What the templates of one call, or of one module, refer to."""

    def __init__(self, index: int | None, device: torch.device | None = None, home: tuple[str, str] = ("", "")) -> None:
        """`home` is the module of the block's class, as it was recorded and as the user's program has it."""
        self.index, self.device, self.home = index, device, home
        self.tensors: dict[int, torch.Tensor] = {}
        self.nodes: list[Any] = []
        self.any_dtype = False  # a cache notes its tensors' type, and a judge also runs the block in float64
        self.sizes: list[tuple[Template, int]] = []  # the ints that a match met, each perhaps before its tensor

    def named(self, name: str) -> Any:
        module, _, path = name.partition(":")
        if module == self.home[0] and hasattr(sys.modules.get(self.home[1]), path):
            return getattr(sys.modules[self.home[1]], path)
        return resolve(name)

    def sizes_agree(self) -> bool:
        return all(
            self.tensors[number].dim() > axis and self.tensors[number].shape[axis] + offset == value
            for (_, number, axis, offset), value in self.sizes
        )


def has_own(entries: Any, index: Any) -> bool:
    return index < len(entries) if isinstance(entries, list) else index in entries


def build(template: Template, scope: Scope) -> Any:
    """The value, with the scope's tensors."""
    if not isinstance(template, tuple):
        return template
    kind = template[0]
    if kind == "tensor":
        return scope.tensors[template[1]]
    if kind == "size":
        return scope.tensors[template[1]].shape[template[2]] + template[3]
    if kind == "again":
        return scope.nodes[template[1]]
    if kind in ("index", "device"):
        return scope.index if kind == "index" else scope.device
    if kind == "float":
        return float(template[1])
    if kind == "dtype":
        return getattr(torch, template[1])
    if kind == "named":
        return scope.named(template[1])
    if kind == "enum":
        return scope.named(template[1])[template[2]]
    if kind in SEQUENCES:
        return SEQUENCES[kind]([build(item, scope) for item in template[1]])
    if kind == "namedtuple":
        return scope.named(template[1])(*[build(item, scope) for item in template[2]])
    if kind == "record":
        return scope.named(template[1])(**{key: build(item, scope) for key, item in template[2]})
    if kind == "method":
        return getattr(build(template[1], scope), template[2])
    if kind == "weak":
        return weakref.ref(build(template[1], scope))
    if kind == "partial":
        function, arguments, keywords = (build(part, scope) for part in template[1:])
        return functools.partial(function, *arguments, **keywords)
    return _build_node(template, scope)


def _build_node(template: Template, scope: Scope) -> Any:
    """It is noted before its parts are built, since they may refer to it."""
    kind = template[0]
    made: Any
    if kind in ("object", "module"):
        made = object.__new__(scope.named(template[1]))
    else:
        made = [] if kind in ("list", "own list") else OrderedDict() if kind == "ordered" else {}
    if kind == "module":
        return fill_module(made, template, scope)
    scope.nodes.append(made)
    if kind == "object":
        for key, item in template[2]:
            object.__setattr__(made, key, build(item, scope))
    elif kind == "list":
        made.extend([build(item, scope) for item in template[1]])
    elif kind in MAPPINGS:
        for key, item in template[1]:
            made[key] = build(item, scope)
    else:
        if kind == "own list":
            made.extend([None] * (scope.index or 0))
        if template[1] != ABSENT:
            put(made, OWN, build(template[1], scope), scope)
    return made


def fill_module(made: torch.nn.Module, template: Template, scope: Scope) -> torch.nn.Module:
    """Its class's own constructor does not run: the template has all that it left behind."""
    torch.nn.Module.__init__(made)
    scope.nodes.append(made)
    for key, item in template[3]:
        vars(made)[key] = build(item, scope)
    return made


def get(node: Any, key: Any, scope: Scope) -> Any:
    """What an update's key stands for: the layer's own entry, all of a list, an item or an attribute."""
    if key == OWN:
        return node[scope.index]
    return list(node) if isinstance(node, list) else node[key] if isinstance(node, dict) else node.__dict__[key]


def put(node: Any, key: Any, value: Any, scope: Scope) -> None:
    if isinstance(node, dict):
        node[scope.index if key == OWN else key] = value
    elif not isinstance(node, list):
        object.__setattr__(node, key, value)
    elif key != OWN:
        node[:] = value
    elif scope.index == len(node):
        node.append(value)
    else:
        node[scope.index or 0] = value
