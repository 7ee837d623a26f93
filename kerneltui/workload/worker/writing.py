"""Writes the files of a block's problem."""

import keyword
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kerneltui.judge.workspace import PROBLEM_FILE
from kerneltui.problem.source import BLOCK_RUNTIME, CALLS_FILE, WEIGHTS_FILE, companions, parse_source
from kerneltui.runtime import block
from kerneltui.runtime.block.describe import UndescribableError
from kerneltui.runtime.block.structure import at_any_rate
from kerneltui.runtime.block.templates import Template
from kerneltui.text import MAX_SOURCE_BYTES, read_source
from kerneltui.workload.shapes import Shapes, size_behind
from kerneltui.workload.worker.forms import Form, Hole
from kerneltui.workload.worker.groups import Group, Instance

_NAMING = ("module", "object", "named", "enum", "namedtuple", "record")
_RESERVED = ("self", "super", "torch", "Model", "ModelNew", "Block", "BLOCK", "DESCRIPTION", "RANGES", "CPU_SIZES")
_PROBLEM = '''"""{class_name} in the {phase} phase, as `kerneltui profile` cut it out of a model.

Model has that class's submodules, weights and attributes. Its forward puts plain tensors into the recorded call, and
returns the call's new tensors:

{call}
"""

import torch
from block_{name} import DESCRIPTION
from {runtime} import Block{more_imports}
{base_import}

{sizes}BLOCK = Block(DESCRIPTION, __file__, calls="{calls}", weights="{weights}")


class Model({base}):
    def __init__(self):
        BLOCK.build(self)

    def forward(self, {arguments}):
        return BLOCK.run(self, super().forward, {arguments})


def get_inputs():
    """Recorded values. Each entry is a shape, its strides and a dtype."""
    {inputs} BLOCK.inputs(
{layouts}
    ){counts}


def get_init_inputs():
    return []
'''


def describe_block(group: Group, instances: Mapping[str, Instance]) -> dict[str, Any]:
    """What `runtime.block.Block` takes. Raises UndescribableError."""
    instance, form = instances[group.samples[0].id.path], group.form
    assert not isinstance(instance.structure, str)
    call, result, updates = _filled((form.call, form.result, form.updates), group)
    # A judge gives a candidate the reference's parameters and buffers, and no other tensor.
    drawn = group.samples[:1] if instance.plain_tensors else group.samples
    return {
        "phase": group.phase,
        "autocast": form.autocast,
        "index": instance.index,
        "index_path": instance.index_path,
        "call": call,
        "inputs": len(form.inputs),
        "result": result,
        "updates": updates,
        "outputs": form.outputs,
        "names": sorted(set(_names((call, result, updates)))),
        "module": at_any_rate(instance.structure.template, group.idle),
        "weights": [tuple(weight) for weight in instance.structure.weights],
        "frozen": instance.frozen,
        "instances": [tuple(instances[sample.id.path].tensor_paths.values()) for sample in drawn],
    }


def _filled(template: Template, group: Group) -> Template:
    if isinstance(template, tuple):
        return tuple(_filled(part, group) for part in template)
    if not isinstance(template, Hole):
        return template
    values = [call.integers[template.number] for call in group.calls]
    if len(set(values)) == 1:
        return values[0]
    if size := size_behind(values, [call.layouts for call in group.calls]):
        return "size", *size
    raise UndescribableError(f"{template.path} is a number that changes from call to call, and follows no input's size")


def _names(template: Template) -> Iterator[str]:
    if isinstance(template, tuple):
        if len(template) > 1 and template[0] in _NAMING and re.fullmatch(r"[\w.]+:[\w.]+", str(template[1])):
            yield template[1]
        for part in template:
            yield from _names(part)


def input_names(form: Form) -> list[str]:
    names: list[str] = []
    for one in form.inputs:
        name = re.sub(r"[^A-Za-z0-9]+", "_", one.path.replace(".layers", "")).strip("_")
        name = name if name.isidentifier() else f"input_{name}"
        while name in names or name in _RESERVED or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def write_support(folder: Path, name: str, description: Mapping[str, Any], workload: Path, weights: Path) -> None:
    """All but problem.py and the recorded calls. Raises UndescribableError, and InputError for the user's own files."""
    own = _own_files(
        {one.partition(":")[0] for one in (*_names(description["module"]), *description["names"])}, workload
    )
    text = "".join(
        [
            '"""The block\'s structure and the form of its call. It holds no tensor\'s values."""\n\n',
            *(f"import {module}\n" for module in own),
            "\nDESCRIPTION = {\n",
            *(f"    {key!r}: {value!r},\n" for key, value in description.items()),
            "}\n",
        ]
    )
    if len(text.encode()) > MAX_SOURCE_BYTES:
        raise UndescribableError(f"its description is over {MAX_SOURCE_BYTES // 10**6} MB, which is the limit")
    files = {f"block_{name}.py": text}
    files |= {f"{BLOCK_RUNTIME}/{path.name}": read_source(path) for path in Path(block.__file__).parent.glob("*.py")}
    imports = "".join(f"import {module}\n" for module in own) + (
        read_source(workload) if workload in own.values() else ""
    )
    imported, needs = companions(parse_source(imports, workload.name), workload.parent)
    files |= imported | {f"{module}.py": read_source(path) for module, path in own.items() if path == workload}
    for relative, source in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_text(source, "utf-8")
    for relative in needs:  # importing the user's file may load them
        if not os.path.lexists(link := folder / relative) and relative not in (CALLS_FILE, WEIGHTS_FILE, PROBLEM_FILE):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(workload.parent / relative)
    try:
        os.link(weights, folder / WEIGHTS_FILE)
    except OSError:  # some file systems have no hard links
        shutil.copy(weights, folder / WEIGHTS_FILE)


def _own_files(modules: set[str], workload: Path) -> dict[str, Path]:
    """Those that come from the workload or from beside it, and so are not installed."""
    found = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(modules)}
    files = {name: Path(file) for name, file in found.items() if file}
    return {
        name: path
        for name, path in files.items()
        if path == workload or workload.parent.joinpath(*name.split(".")) in (path.with_suffix(""), path.parent)
    }


def problem_source(group: Group, description: Mapping[str, Any], shapes: Shapes, counts: Sequence[int] = ()) -> str:
    """`counts` are the places of the inputs that must not be made up as 0."""
    names = input_names(group.form)
    module, _, path = description["module"][1].partition(":")
    top, dot, nested = path.partition(".")
    alias = "Original" if top in _RESERVED else top
    sizes = [f"{name} = {high}\n" for name, (_, high) in shapes.ranges.items()]
    sizes += [f"RANGES = {shapes.ranges!r}\n".replace("'", '"')] * bool(sizes)
    return _PROBLEM.format(
        class_name=path,
        phase=group.phase,
        call=_call_words(description, names).replace("\\", "\\\\").replace('"', '\\"'),
        name=group.name,
        runtime=BLOCK_RUNTIME,
        base_import=f"from {module} import {top}" + f" as {alias}" * (alias != top),
        base=alias + dot + nested,
        sizes="".join(sizes),
        more_imports=", recorded" * bool(counts),
        inputs="inputs =" if counts else "return",
        counts=f"\n    return recorded.at_least_one(inputs, {', '.join(map(str, counts))})" * bool(counts),
        calls=CALLS_FILE,
        weights=WEIGHTS_FILE,
        arguments=", ".join(names),
        layouts="\n".join(
            f"        {name}=({_tuple(shape)}, {_tuple(stride)}, torch.{one.dtype}),"
            for name, (shape, stride), one in zip(names, shapes.formulas, group.form.inputs, strict=True)
        ),
    )


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _call_words(description: Mapping[str, Any], inputs: Sequence[str]) -> str:
    """The call as Python would write it, for whoever writes a kernel."""
    outputs = description["outputs"]
    names = {number: f"output{place}" for place, number in enumerate(outputs)} | dict(enumerate(inputs))

    def words(template: Template) -> str:
        match template:
            case ("tensor", number):
                return names[number]
            case ("size", number, axis, offset):
                return f"{names[number]}.shape[{axis}]" + f" + {offset}" * bool(offset)
            case ("tuple" | "list" | "shape", items) | ("namedtuple", _, items):
                return _tuple(list(map(words, items)))
            case ("dict" | "ordered", pairs):
                return "{" + ", ".join(f"{key!r}: {words(item)}" for key, item in pairs) + "}"
            case ("object" | "record", name, pairs):
                return f"{name.partition(':')[2]}({', '.join(f'{key}={words(item)}' for key, item in pairs)})"
            case ("own list" | "own dict", item):
                return f"{{this layer: {words(item)}}}"
            case ("again", _):
                return "that argument"
            case (*_, last):
                return str(last)
        return repr(template)

    (_, args), (_, kwargs) = description["call"][1]
    arguments = [*map(words, args), *(f"{key}={words(item)}" for key, item in kwargs)]
    lines = [f"forward({', '.join(arguments)})", f"returns {words(description['result'])}"]
    if updates := [
        f"{key if isinstance(key, str) else 'an entry'}={words(new)}" for _, key, new in description["updates"]
    ]:
        lines.append(f"sets, in its arguments: {', '.join(updates)}")
    if description["autocast"]:
        lines.append(f"runs under autocast to {description['autocast']}")
    return "\n".join(f"    {line}" for line in lines)
