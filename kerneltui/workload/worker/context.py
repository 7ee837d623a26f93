"""What a kernel's writer should know of a block: its parts, the code that it runs, and where PyTorch's time goes.

It goes into prompts, so it holds no tensor's values and no path.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType, FrameType

import torch

from kerneltui.judge.worker.common.tensors import output_leaves
from kerneltui.judge.worker.timing.operators import operator_times
from kerneltui.problem.source import BLOCK_RUNTIME

MAX_SOURCE = 60_000  # characters
_MOST_PARTS = 80
_ON_TENSORS = re.compile(r"\b(torch|F)\.(?!compiler\.|is_|jit\.)")
_PLUMBING = ("torch", "problem", BLOCK_RUNTIME, "kerneltui", *sys.stdlib_module_names)


def write_context(model: torch.nn.Module, inputs: Callable[[], list[torch.Tensor]], training: bool) -> str:
    """Markdown. `inputs` gives fresh ones for each call."""

    def step(given: list[torch.Tensor]) -> None:
        with torch.set_grad_enabled(training):
            outputs = [one for one in output_leaves(model(*given), given[0].device) if one.requires_grad]
            if outputs:
                torch.autograd.backward(outputs, outputs)

    def fresh() -> list[torch.Tensor]:
        return [one.requires_grad_().clone() if training and one.is_floating_point() else one for one in inputs()]

    ran = _code_that_runs(functools.partial(step, fresh()))
    given = fresh()
    operators = operator_times(functools.partial(step, given), given[0].device)
    return "\n".join(
        [
            "### Its parts\n\n```text",
            *_parts(model),
            *_settings_read(model, ran),
            "```\n\n### The code that it runs\n\n```python",
            _source(model, ran) or "# PyTorch's own",
            f"```\n\n### PyTorch's time for each operator, in its largest call{' with its backward pass' * training}\n",
            "| operator | input shapes | calls | ms |\n|---|---|---|---|",
            *(f"| {one.name} | {one.shapes} | {one.calls} | {one.time_ms:.3g} |" for one in operators),
            "",
        ]
    )


def _parts(model: torch.nn.Module) -> list[str]:
    """Of a row of like layers, only the first."""
    lines, seen, skipped = [], set(), tuple[str, ...]()
    for path, module in model.named_modules(prefix="self"):
        if path.startswith(skipped):
            continue
        parent, _, last = path.rpartition(".")
        if last.isdigit() and (key := (parent, repr(module))) in seen:
            skipped += (f"{path}.",)
            continue
        if last.isdigit():
            seen.add(key)
        held = [
            f"{name}={value!r}"
            for name, value in vars(module).items()
            if not name.startswith("_") and name != "training" and _is_a_setting(value)
        ]
        count = f" of {len(module)}" if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) else ""
        kind = type(module).__mro__[path == "self"].__name__
        lines.append(f"{path}: {kind}{count}({', '.join(held)})")
    return lines[:_MOST_PARTS] + ["..."] * (len(lines) > _MOST_PARTS)


def _settings_read(model: torch.nn.Module, ran: Sequence[CodeType]) -> list[str]:
    """Of an object such as a `config`, which has hundreds, only those that the code which ran names."""
    names, lines = {name for code in ran for name in code.co_names}, dict[str, str]()
    for path, module in model.named_modules(prefix="self"):
        for attribute, holder in vars(module).items():
            held = getattr(holder, "__dict__", {}) if attribute in names and not callable(holder) else {}
            if read := [f"{name}={value!r}" for name, value in held.items() if name in names and _is_a_setting(value)]:
                lines.setdefault(settings := ", ".join(read), f"{path}.{attribute}: {settings}")
    return list(lines.values())[:_MOST_PARTS]


def _is_a_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) < 8 and all(isinstance(item, int) for item in value)
    return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier() and len(value) < 30)


def _code_that_runs(run: Callable[[], None]) -> list[CodeType]:
    ran: dict[CodeType, None] = {}

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            ran[frame.f_code] = None

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return list(ran)


def _source(model: torch.nn.Module, ran: Sequence[CodeType]) -> str:
    """The modules' classes, the functions of their files, then other code that touches tensors. Only what ran."""
    wanted: dict[tuple[str, str], set[str]] = defaultdict(set)  # methods, by file and top-level name
    for code in ran:
        top, _, rest = code.co_qualname.partition(".")
        wanted[code.co_filename, top].add(rest.partition(".")[0])
    kinds = {kind for module in model.modules() for kind in type(module).__mro__ if "forward" in vars(kind)}
    forwards = [inspect.unwrap(vars(kind)["forward"]) for kind in kinds]
    codes = [forward.__code__ for forward in forwards if hasattr(forward, "__code__")]
    classes = {(code.co_filename, code.co_qualname.partition(".")[0]) for code in codes}
    files = {file for file, _ in classes}
    texts, room = [], MAX_SOURCE
    for key in sorted(wanted, key=lambda key: (key not in classes, key[0] not in files)):
        text = _definition(*key, wanted[key] | ({"__init__"} if key in classes else set()))
        if text and len(text) <= room and (key[0] in files or _ON_TENSORS.search(text)):
            texts.append(text)
            room -= len(text)
    return "\n\n\n".join(texts)


@functools.cache
def _definitions(file: str) -> dict[str, str]:
    lines = linecache.getlines(file)
    try:
        body = ast.parse("".join(lines)).body
    except SyntaxError:
        return {}
    return {
        node.name: "".join(lines[node.lineno - 1 : node.end_lineno])
        for node in body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    }


def _definition(file: str, name: str, methods: set[str]) -> str:
    """Without docstrings and annotations, which are most of a library's text."""
    tree = ast.parse(_definitions(file).get(name, ""))
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            node.body = [one for one in node.body if getattr(one, "name", None) in methods] or [ast.Pass()]
        elif isinstance(node, ast.FunctionDef):
            node.body, node.returns = node.body[ast.get_docstring(node) is not None :] or [ast.Pass()], None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree)
