"""The calls that the judge verified, one for each shape of the problem. They are found by running the reference."""

import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch

from ..instances import init_arguments
from .description import Description, class_attributes
from .expected import Facts, Lookups
from .nests import PLAIN, Layout, fixed_in, gather, layouts, outline, output_leaves, substitute
from .sources import (
    BACKWARD,
    DEFAULT_DTYPE,
    MANIFEST,
    ON_GPU,
    PACKAGE,
    RANGES,
    STATISTICS,
    TARGET,
    Reference,
    as_judged,
    isolated,
    problem_at,
    problem_with,
)


@dataclass(frozen=True)
class Output:
    """One thing that the reference returns. Tensors are numbered through the inputs, the weights and the constants."""

    layout: Layout | None  # None for a Python number. The strides are those of the device that was probed.
    number: type | None = None
    source: int | None = None  # the tensor whose memory it shares
    offset: int | None = None  # from the start of that tensor; None if it is that very tensor
    differentiable: bool = False  # in a kernel that trains


@dataclass(frozen=True)
class VerifiedShape:
    index: int  # in the manifest
    facts: Facts  # of the module's description
    lookups: Lookups
    reads_values: bool  # in Python, to choose a branch or a size
    modal: tuple[str, ...]  # the modules whose training flag the reference reads
    weights: dict[str, Layout]
    unread: frozenset[str]  # the weights that the reference does not use
    constants: dict[str, Layout]
    inputs: list[Any]  # layouts and plain values
    written: tuple[int, ...]  # the input tensors that the reference updates in place
    result: Any  # the outline of what it returns, with an Output for each leaf
    outputs: tuple[Output, ...]
    skeleton: torch.nn.Module  # a reference, whose own tensors are never used
    skeleton_tensors: tuple[torch.Tensor, ...]  # its weights, then its constants
    trained: tuple[int, ...] = ()  # the tensors whose gradients were verified
    statistics: tuple[int, ...] = ()  # those that a call in training mode updates, counted from the end

    def nested(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The arguments of forward that hold these tensors."""
        if len(tensors) == len(self.inputs) and all(type(wanted) is Layout for wanted in self.inputs):
            return list(tensors)
        rest = iter(tensors)
        return list(substitute(self.inputs, Layout, lambda layout: next(rest)))

    def run_reference(self, tensors: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> Any:
        """PyTorch's result for the input tensors, with `state` as its weights and constants."""
        return self.reference_with(state).forward(*self.nested(tensors))

    def reference_with(self, state: Sequence[torch.Tensor]) -> torch.nn.Module:
        replacements = {id(own): given for own, given in zip(self.skeleton_tensors, state, strict=True)}
        return copy.deepcopy(self.skeleton, replacements)


class _Uses(torch.overrides.TorchFunctionMode):
    """Notes each tensor that torch is given, with the version that it then had."""

    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[torch.Tensor, int] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        for tensor in gather([arguments, keywords]):
            self.versions.setdefault(tensor, tensor._version)
        return function(*arguments, **(keywords or {}))


@contextmanager
def _noting_lookups(modules: dict[str, torch.nn.Module]) -> Iterator[dict[str, set[str]]]:
    """The attributes that are looked up in each module, found or not."""

    def spy(names: set[str]) -> Any:
        def look_up(module: torch.nn.Module, name: str) -> Any:
            by_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            machinery = by_torch and name != "forward" and hasattr(torch.nn.Module, name)
            if not (machinery or isinstance(getattr(type(module), name, None), property)):
                names.add(name)
            return object.__getattribute__(module, name)

        return look_up

    lookups = {path: set[str]() for path in modules}
    with ExitStack() as stack:
        for path, module in modules.items():
            stack.callback(object.__setattr__, module, "__class__", kind := type(module))
            spying = type(kind.__name__, (kind,), {"__getattribute__": spy(lookups[path])})
            object.__setattr__(module, "__class__", spying)
        yield lookups


def _named_in_methods(kind: type) -> set[str]:
    methods = [inspect.unwrap(getattr(kind, name)) for name in class_attributes(kind) if callable(getattr(kind, name))]
    return {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _output(leaf: Any, given: list[torch.Tensor]) -> Output:
    if not isinstance(leaf, torch.Tensor):
        return Output(None, number=type(leaf))
    for place, tensor in enumerate(given):
        if leaf is tensor:
            return Output(layouts(leaf), source=place)
    for place, tensor in enumerate(given):
        if _storage(leaf) == _storage(tensor):
            return Output(layouts(leaf), source=place, offset=int(leaf.storage_offset() - tensor.storage_offset()))
    return Output(layouts(leaf))


def _own(value: Any) -> Any:
    """A probe runs on another device, and may run another copy of the problem's classes."""
    if isinstance(value, torch.device):
        return torch.device(TARGET)
    if isinstance(value, type) and value.__module__.startswith(PACKAGE) and value.__module__.endswith(".problem"):
        return getattr(problem_at(0), value.__qualname__, value)
    return value


def _named(facts: dict[str, Any]) -> dict[str, Any]:
    """Each shape has its own copy of the problem's classes and functions, so those are told apart by name."""
    return {path: fact if isinstance(fact, PLAIN) else getattr(fact, "__name__", "") for path, fact in facts.items()}


def _runs_without_values(model: torch.nn.Module, state: list[torch.Tensor], inputs: list[Any]) -> bool:
    with suppress(Exception), torch.device("meta"):
        hollow = copy.deepcopy(model, {id(tensor): tensor.to("meta") for tensor in state})
        hollow(*substitute(inputs, torch.Tensor, lambda tensor: tensor.to("meta")))
        return True
    return False


def _differentiable(model: torch.nn.Module, inputs: list[Any], trained: Sequence[int]) -> list[bool]:
    """Which of the reference's outputs have a gradient."""
    places = iter(range(len(gather(inputs))))
    with torch.enable_grad():
        given = substitute(inputs, torch.Tensor, lambda it: it.detach().requires_grad_(next(places) in trained).clone())
        return [isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in output_leaves(model(*given))]


def _probe(index: int, device: str, point: tuple[int, ...]) -> VerifiedShape | None:
    """None if no ModelNew can be the module of this shape, as when the constructor reads a size that `--also` set."""
    problem = problem_at(index)
    with (
        as_judged(DEFAULT_DTYPE),
        torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []),
        torch.device(device),
    ):
        arguments, keywords = init_arguments(problem.get_init_inputs())
        judged, model = (kind(*arguments, **keywords).train(BACKWARD) for kind in (problem.Model, Reference))
        description, own = Description(judged), Description(model)
        if _named(own.facts) != _named(description.facts) or layouts(own.weights) != layouts(description.weights):
            return None
        if judged._forward_hooks or judged._forward_pre_hooks:  # the kernel does their work, and they would run again
            return None
        inputs = list((problem_with(point) if point else problem).get_inputs())
        tensors, state = gather(inputs), [*description.weights.values(), *description.constants.values()]
        input_layouts = layouts(inputs)
        with _noting_lookups(description.modules) as lookups, _Uses() as uses:
            result = judged(*inputs)
    read = set(map(_storage, uses.versions))
    written = {_storage(tensor) for tensor, version in uses.versions.items() if tensor._version != version}
    outputs = tuple(_output(leaf, tensors + state) for leaf in output_leaves(result))
    named = [*(f"input {place}" for place in range(len(tensors))), *description.weights]
    trained = tuple(place for place, name in enumerate(named) if name in MANIFEST["gradients"])
    if BACKWARD:
        with as_judged(DEFAULT_DTYPE), torch.device(device):
            flags = _differentiable(judged, inputs, trained)
        outputs = tuple(replace(output, differentiable=flag) for output, flag in zip(outputs, flags, strict=True))
    # Where the reference looks at values, other values may take it down another path.
    sure = device == "meta" or _runs_without_values(judged, state, inputs)
    returned = outline(result, iter(outputs), _own)
    if not sure and any(isinstance(value, (str, bytes, Enum)) for value in fixed_in(returned)):
        return None  # such as a label that the values choose, which no check has seen
    for path, module in description.modules.items():  # the target device may take a branch that the probe did not
        lookups[path] |= _named_in_methods(type(module)) & {"training", *class_attributes(type(module))}
    names = {path: tuple(sorted({*has, *lookups.get(path, ())})) for path, has in description.attributes.items()}
    return VerifiedShape(
        index=index,
        facts=Facts(own.facts),
        lookups=Lookups(names, complete=sure and not any("__dict__" in looked_up for looked_up in lookups.values())),
        reads_values=not sure,
        modal=tuple(path for path, names in lookups.items() if "training" in names or not sure),
        weights=layouts(description.weights),
        unread=frozenset(name for name, weight in description.weights.items() if sure and _storage(weight) not in read),
        constants=layouts(description.constants),
        inputs=input_layouts,
        written=tuple(place for place, tensor in enumerate(tensors) if _storage(tensor) in written),
        result=returned,
        outputs=outputs,
        skeleton=model,
        skeleton_tensors=(*own.weights.values(), *own.constants.values()),
        trained=trained,
        statistics=tuple(place - len(state) for place, name in enumerate(description.weights) if name in STATISTICS),
    )


def verified_at(index: int, point: tuple[int, ...] = ()) -> VerifiedShape | None:
    """Without a point, each range is at its high end."""
    with torch.inference_mode(False), torch.no_grad(), isolated() if point else nullcontext():
        with suppress(Exception):  # a problem that looks at its values needs real tensors
            return _probe(index, "meta", point)
        with suppress(Exception) if ON_GPU else nullcontext():  # and a few operations need the GPU
            return _probe(index, "cpu", point)
        return _probe(index, TARGET, point)


def _joined(parts: list[Lookups]) -> Lookups:
    paths = {path for part in parts for path in part.names}
    names = {path: tuple(sorted({name for part in parts for name in part.names.get(path, ())})) for path in paths}
    return Lookups(names, all(part.complete for part in parts))


def _samples(main: VerifiedShape) -> list[VerifiedShape]:
    """The main shape at the other timed sizes, where the reference may take other paths. Real tensors cost more."""
    points = [tuple(entry["sizes"][name] for name in RANGES) for entry in MANIFEST["timed"][:-1]]
    return [shape for point in points[: 2 if main.reads_values else None] if (shape := verified_at(0, point))]


# Made on import, which is the one moment that is surely outside of any tracer.
SHAPES = [shape for index in range(len(MANIFEST["shapes"])) if (shape := verified_at(index))]
SAMPLES = _samples(SHAPES[0]) if RANGES and SHAPES and SHAPES[0].index == 0 else []
if SAMPLES:
    SHAPES[0] = replace(
        SHAPES[0],
        modal=tuple(dict.fromkeys(path for shape in (SHAPES[0], *SAMPLES) for path in shape.modal)),
        unread=SHAPES[0].unread.intersection(*(shape.unread for shape in SAMPLES)),
    )
LOOKUPS = _joined([shape.lookups for shape in (*SHAPES, *SAMPLES)])
