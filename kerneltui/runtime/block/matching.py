"""Tells whether a value has the form of a template.

A decoding step's cache has hundreds of parts, and the GPU waits while they are tested. So a template is written out as
one function with no loop and no call of its own. That also leaves torch.compile no template to guard.
"""

from collections.abc import Callable
from typing import Any

import torch

from .templates import ABSENT, MAPPINGS, SEQUENCES, Scope, Template, build, has_own

Matcher = Callable[[Any, Scope], bool]
_NAMES = {"torch": torch, "Tensor": torch.Tensor, "build": build, "has_own": has_own}
_NAMES |= {f"{kind}_type": type_ for kind, type_ in (SEQUENCES | MAPPINGS).items()}


def matcher_of(template: Template) -> Matcher:
    """A test of whether a value has this form. It notes the value's tensors and containers in the scope."""
    writer = _Writer()
    writer.match(template, "value")
    body = "\n    ".join(["tensors, nodes = scope.tensors, scope.nodes", *writer.lines, "return True"])
    names: dict[str, Any] = dict(_NAMES)
    exec(compile(f"def match(value, scope):\n    {body}\n", "<template>", "exec"), names)
    match: Matcher = names["match"]
    return match


class _Writer:
    """A template is a literal, and its parts enter the code only by their `repr`."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def local(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def match(self, template: Template, expression: str) -> None:
        if template is None or type(template) is bool:
            self.require(f"{expression} is {template!r}")
            return
        value = self.local(expression)
        if not isinstance(template, tuple):
            self.require(f"type({value}) is {type(template).__name__} and {value} == {template!r}")
        elif template[0] in ("tuple", "shape", "namedtuple", "record"):
            self.unnumbered(template, value)
        elif template[0] in ("list", "object", "own list", "own dict", *MAPPINGS):
            self.lines.append(f"nodes.append({value})")
            self.node(template, value)
        else:
            self.leaf(template, value)

    def leaf(self, template: Template, value: str) -> None:
        kind = template[0]
        if kind == "tensor":
            self.require(f"isinstance({value}, Tensor)")
            self.lines.append(f"if {template[1]!r} not in tensors: tensors[{template[1]!r}] = {value}")
            self.lines.append(f"elif tensors[{template[1]!r}] is not {value}: return False")
        elif kind == "size":
            self.require(f"isinstance({value}, int)")
            self.lines.append(f"scope.sizes.append(({template!r}, {value}))")
        elif kind == "again":
            self.require(f"nodes[{template[1]!r}] is {value}")
        elif kind == "device":
            self.require(f"isinstance({value}, torch.device)")
        elif kind == "dtype":
            exact = f"{value} is getattr(torch, {template[1]!r})"
            self.require(f"isinstance({value}, torch.dtype) if scope.any_dtype else {exact}")
        else:
            wanted = self.local(f"build({template!r}, scope)")
            self.require(f"type({value}) is type({wanted}) and {value} == {wanted}")

    def unnumbered(self, template: Template, value: str) -> None:
        kind = template[0]
        if kind in SEQUENCES:
            self.require(f"type({value}) is {kind}_type")
        else:
            self.is_a(template[1], value)
        if kind == "record":
            self.pairs(template[2], f"dict({value}.items())")
        else:
            self.items(template[-1], value)

    def node(self, template: Template, value: str) -> None:
        kind = template[0]
        if kind == "list":
            self.require(f"type({value}) is list")
            self.items(template[1], value)
        elif kind in MAPPINGS:
            self.require(f"type({value}) is {kind}_type")
            self.pairs(template[1], value)
        elif kind == "object":
            self.is_a(template[1], value)
            self.pairs(template[2], f"{value}.__dict__")
        else:
            self.require(f"type({value}) is {'list' if kind == 'own list' else 'dict'} and scope.index is not None")
            self.require(f"{'not ' * (template[1] == ABSENT)}has_own({value}, scope.index)")
            if template[1] != ABSENT:
                self.match(template[1], f"{value}[scope.index]")

    def is_a(self, name: str, value: str) -> None:
        """The user's own classes live in `__main__` one day and in an imported file the next."""
        self.require(f"type({value}).__qualname__ == {name.partition(':')[2]!r}")

    def items(self, templates: tuple[Template, ...], values: str) -> None:
        self.require(f"len({values}) == {len(templates)}")
        for place, template in enumerate(templates):
            self.match(template, f"{values}[{place}]")

    def pairs(self, pairs: tuple[tuple[Any, Template], ...], expression: str) -> None:
        values = self.local(expression)
        self.require(" and ".join([f"len({values}) == {len(pairs)}", *(f"{key!r} in {values}" for key, _ in pairs)]))
        for key, template in pairs:
            self.match(template, f"{values}[{key!r}]")
