"""The files that `kerneltui new` writes. Their texts are the templates beside this file."""

import ast
import keyword
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.languages import language_for, language_named
from kerneltui.problem.ranges import describe_ranges, judged_ranges, read_ranges
from kerneltui.records.errors import InputError
from kerneltui.records.hardware import TargetName
from kerneltui.records.problem import Baseline, TensorInfo

_TAKEN = (
    "alignas auto bool case catch char const default delete do double enum explicit export extern false float friend "
    "goto half inline int long namespace new operator private protected public register short signed sizeof static "
    "struct switch template this throw true typedef typename union unsigned using virtual void volatile "
    "self torch kernel stream i count blocks BLOCK linux unix ctx Passes outputs triton tl WARPS"
)
Named = Sequence[tuple[str, TensorInfo]]


class Argument(NamedTuple):
    """One parameter of the kernel, and the Python expression that model.py passes for it."""

    type: str
    name: str
    passed: str
    about: str = ""


class StarterOutput(NamedTuple):
    name: str
    made: str  # the expression that allocates it


class Function(NamedTuple):
    """One `extern "C"` function, with a loop over the elements of `written`."""

    name: str
    arguments: list[Argument]
    written: Argument
    others: str  # what else its TODO asks for


class Backward(NamedTuple):
    """The names in the backward half of model.py."""

    saved: list[str]  # the tensors among forward's arguments
    plain: list[str]  # the rest of them
    given: list[str]  # a gradient for each output
    gradients: dict[str, str]  # by the argument that each belongs to


def problem_starter(range_flags: Sequence[str] = ()) -> str:
    """Raises InputError for a range that the starter cannot have."""
    ranges, _ = read_ranges(ast.parse(_render("problem.py", rows=None)), range_flags, {})
    if others := ranges.keys() - {"rows"}:
        raise InputError(f"the starter's weight has {others.pop()} elements, so only rows can have a range")
    return _render("problem.py", rows=ranges.get("rows"))


def candidate_starter(
    problem: str, baseline: Baseline, target: TargetName, backward: bool = False, language: str | None = None
) -> dict[str, str]:
    """The two files, by name. The kernel gets every input, weight and output, and the sizes of the inputs."""
    names, ranges = _Names(), judged_ranges(baseline)
    inputs = [(names.take(info.name), info) for info in baseline.inputs]
    tensors = [(name, info) for name, info in inputs if info.shape is not None]
    weights = [(names.take(info.name), info) for info in baseline.weights]
    attributes = {name: re.sub(r"\.(\d+)\b", r"[\1]", f"self.{info.name}") for name, info in weights}
    updated = [name for place, (name, _) in enumerate(tensors) if place in baseline.updated_inputs]
    read = [argument for name, info in inputs for argument in _input(name, info, target, name in updated)]
    read += [
        _tensor(name, info, target, name if backward else attributes[name], info.name in baseline.updated_buffers)
        for name, info in weights
    ]
    results = [(names.take("out"), info) for info in baseline.outputs]
    sizes = [
        Argument("int64_t", names.take(f"{name}_dim{axis}"), f"{name}.shape[{axis}]")
        for name, info in tensors
        for axis in range(len(info.shape or ()))
    ]

    def function(name: str, given: list[Argument], made: Named, rest: str, in_place: Sequence[str] = ()) -> Function:
        written = [_tensor(name, info, target, name, writes=True) for name, info in made]
        first = written[0] if written else next(argument for argument in given if argument.name in in_place)
        count = Argument("int64_t", "count", f"{first.name}.numel()", f"the elements of {first.name}")
        others = f", and the other {rest}" if written[1:] else ""
        others += (
            f", and update {', '.join(more)} in place" if (more := [n for n in in_place if n != first.name]) else ""
        )
        return Function(name, [*given, *written, *sizes, count], first, others)

    functions, halves = [function("forward", read, results, "outputs", updated)], None
    if backward:
        known_as = {f"input {place}": named for place, named in enumerate(tensors)}
        known_as |= {info.name: (name, info) for name, info in weights}
        trained = [known_as[key] for key in baseline.gradients if key in known_as]
        gradients = {name: names.take(f"grad_{name}") for name, _ in trained}
        given = [(names.take(f"grad_{name}"), info) for name, info in results]
        floating = [_tensor(name, t, target, f"{name}.contiguous()") for name, t in given if "float" in t.dtype]
        functions.append(function("backward", floating + read, [(gradients[n], t) for n, t in trained], "gradients"))
        plain = [name for name, info in inputs if info.shape is None]
        halves = Backward([name for name, _ in tensors + weights], plain, [name for name, _ in given], gradients)

    kernel_file = language_named(language, target).kernel_file
    highs = [high for _, high in ranges.values()]
    values: dict[str, object] = {
        "problem": problem,
        "functions": functions,
        "backward": halves,
        "returns": baseline.returns,
        "inputs": [name for name, _ in inputs],
        "weights": attributes,
        "outputs": [StarterOutput(name, _allocation(info, tensors, target, highs)) for name, info in results],
        "sizes": [f"{name}={value}" for name, value in baseline.sizes.items()],
        "ranges": describe_ranges(ranges),
        "kernel_file": kernel_file,
    }
    return {name: _render(name, **values) for name in (kernel_file, MODEL_FILE)}


class _Names:
    """Hands out names that are new, and legal in both C++ and Python."""

    def __init__(self) -> None:
        self._taken = {*_TAKEN.split(), *keyword.kwlist}

    def take(self, wish: str) -> str:
        stem = re.sub(r"^(?=\d|$)", "value", re.sub(r"\W+", "_", wish, flags=re.ASCII).strip("_"))
        name, number = stem, 1
        while name in self._taken:
            name = f"{stem}{(number := number + 1)}"
        self._taken.add(name)
        return name


def _tensor(name: str, info: TensorInfo, target: TargetName, passed: str, writes: bool = False) -> Argument:
    element = language_for(target).element_types.get(info.dtype, "void")
    return Argument(f"{'' if writes else 'const '}{element}*", name, passed, f"{info.dtype} {list(info.shape or ())}")


def _input(name: str, info: TensorInfo, target: TargetName, updated: bool) -> Iterator[Argument]:
    """A value that is neither a tensor nor a number stays in Python. An update of a contiguous copy would be lost."""
    if info.shape is not None:
        yield _tensor(name, info, target, name if updated else f"{name}.contiguous()", writes=updated)
    elif info.dtype in ("True", "False"):
        yield Argument("bool", name, name, info.dtype)
    elif re.fullmatch(r"-?(\d[\d.e+-]*|inf)", info.dtype):
        yield Argument("int64_t" if info.dtype.lstrip("-").isdigit() else "double", name, name, info.dtype)


def _allocation(output: TensorInfo, inputs: Named, target: TargetName, varying: Sequence[int]) -> str:
    """The shape of the only input that has it, else the numbers that were seen, with the first input's batch.

    A number that a range varies is taken from an input too.
    """
    alike = [name for name, info in inputs if info.shape == output.shape]
    axes = [(size, f"{name}.shape[{axis}]") for name, info in inputs for axis, size in enumerate(info.shape or ())]
    follows = {size: axis for size, axis in reversed(axes) if size in varying}
    sizes = [follows.get(size, str(size)) for size in output.shape or ()]
    if inputs and output.shape and output.shape[:1] == (inputs[0][1].shape or ())[:1]:
        sizes[0] = f"{inputs[0][0]}.shape[0]"
    shape = f"{alike[0]}.shape" if len(alike) == 1 else f"[{', '.join(sizes)}]"
    device = f"{inputs[0][0]}.device" if inputs else f'"{target}"'
    return f"torch.empty({shape}, dtype=torch.{output.dtype}, device={device})"


def _render(name: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(
        loader=loader, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template(f"{name}.jinja").render(values)
