"""The problem at one shape: its inputs, its PyTorch result and its exact answer."""

import copy
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kerneltui.judge.worker.accuracy.reference import narrow_types, precision
from kerneltui.judge.worker.accuracy.reference.addends import Addends
from kerneltui.judge.worker.accuracy.reference.behaviour import Behaviour, Filled, observe, unwritten
from kerneltui.judge.worker.common import loading
from kerneltui.judge.worker.common.tensors import map_tensors, output_leaves, strided_copy, tensors_in
from kerneltui.judge.worker.device.interface import Backend
from kerneltui.runtime.weights import weights_of

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Draw:
    """All that one call depends on. Nothing changes its tensors."""

    inputs: list[Any]
    weights: Weights = field(default_factory=dict)  # those that differ from the model's own


class Reference:
    """Runs in the worker only. The constructor raises InputError for a problem that no kernel could reproduce.

    Every result is a list: the outputs, then the inputs that forward updates in place.
    """

    def __init__(self, folder: Path, sizes: Mapping[str, str], backend: Backend) -> None:
        self.sizes, self.backend = dict(sizes), backend
        self.problem = loading.run_problem(folder, sizes)
        self.answer_dtype = torch.float64
        self.why_float32 = ""
        self._answered = False
        self.new_weights()
        self.behaviour = self._observe()
        roles = self.behaviour.roles.of
        self.tables = {
            name
            for name, weight in self.weights.items()
            if weight.is_floating_point() and name in roles and "table" in roles[name].uses
        }

    @property
    def is_block(self) -> bool:
        """Whether it was cut from a workload. Its problem carries a copy of the class, so only the name tells."""
        return type(getattr(self.problem, "BLOCK", None)).__name__ == "Block"

    def _build(self) -> torch.nn.Module:
        return loading.build_model(self.problem.Model, self.problem, self.seed, self.backend.device)

    def _observe(self) -> Behaviour:
        return observe(self.model, self.draw().inputs, self.draw().inputs, self.backend.device, self.with_weights({}))

    def runnable(self, model: torch.nn.Module, forward: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """What takes a draw's inputs, for the model or a copy of it. `forward` is another form of that model."""
        return model if forward is None else forward

    def resize(self, problem: ModuleType, sizes: Mapping[str, str], behaviour: Behaviour | None = None) -> None:
        """Draw from another run of the problem's file, with the same model. `behaviour` is known from before."""
        self.problem, self.sizes = problem, dict(sizes)
        self.behaviour = behaviour or self._observe()

    def new_weights(self) -> None:
        self.seed = secrets.randbits(62)
        self.model = self._build()
        self._run = self.runnable(self.model)
        self.weights: Weights = {name: weight.detach() for name, weight in weights_of(self.model).items()}
        self._bound: Weights = {}
        self._wide: tuple[Weights, torch.nn.Module] | None = None
        loading.seed_everything(secrets.randbits(62))  # the runner learns the weights' seed, and never the inputs'

    def release_memory(self) -> None:
        """Changed and widened weights were cut from large cached blocks, which they would keep from going back."""
        self.with_weights({})
        self._wide = None

    def draw(self) -> Draw:
        return Draw(loading.draw_inputs(self.problem, self.backend.device))

    def roomiest_inputs(self) -> list[Any]:
        """Of a draw that takes as much memory as any."""
        return self.draw().inputs

    def name_of(self, result: int) -> str:
        """Empty for an only output."""
        if (place := result - len(self.behaviour.layouts)) >= 0:
            return f"input {self.behaviour.updated[place]}, which the reference updates in place,"
        named = f" ({name})" if (name := self.behaviour.layouts[result].name) else ""
        return f"output {result}{named}" if len(self.behaviour.layouts) > 1 else ""

    def with_weights(self, changed: Weights) -> Callable[..., Any]:
        """The model itself, or its training step, until the next call of any method."""
        if changed is not self._bound and (changed or self._bound):
            for name, weight in weights_of(self.model).items():
                if name in changed or name in self._bound:
                    weight.data = changed.get(name, self.weights[name])
            self._bound = changed
        return self._run

    def safe_copy(self, inputs: list[Any]) -> list[Any]:
        """The inputs, with copies of those that forward updates."""
        places = iter(range(len(tensors_in(inputs))))
        return list(
            map_tensors(lambda one: strided_copy(one) if next(places) in self.behaviour.updated else one, inputs)
        )

    def results(self, returned: object, inputs: list[Any]) -> list[torch.Tensor]:
        given = tensors_in(inputs)
        return [*output_leaves(returned, self.backend.device), *(given[place] for place in self.behaviour.updated)]

    def eager(self, draw: Draw, fill: int = 0) -> list[torch.Tensor]:
        inputs, model = self.safe_copy(draw.inputs), self.with_weights(draw.weights)
        with self._filled(fill):
            return self.results(model(*inputs), inputs)

    def unwritten(self, draw: Draw) -> list[torch.Tensor] | None:
        """The elements that forward never writes, if there can be any. A kernel may leave anything there."""
        if not self.behaviour.leaves_unwritten:
            return None
        return list(map(unwritten, self.eager(draw), self.eager(draw, 101)))

    def work_shares(self, draw: Draw) -> list[float]:
        """For each result, the part that is not a residual or a constant added at the end."""
        if not self.behaviour.ends_in_sum:
            return [1.0] * len(self.behaviour.results)
        with Addends([*tensors_in(draw.inputs), *(self.weights | draw.weights).values()]) as addends:  # type: ignore[operator]
            results = self.eager(draw)
        return [addends.share(result) for result in results]

    def answer(self, draw: Draw, nudge: float = 0.0, seed: int = 0) -> list[torch.Tensor]:
        """With `nudge`, each input value is first moved by up to that share of itself."""
        try:
            return self._answer(draw, nudge, seed)
        except Exception as error:
            memory = isinstance(error, torch.OutOfMemoryError)
            if self.answer_dtype == torch.float32 or (self._answered and not memory):
                raise
            self.why_float32 = "it does not fit in memory" if memory else f"it fails ({loading.explain(error, '')})"
        self.answer_dtype, self._wide = torch.float32, None
        self.backend.release_memory()
        return self._answer(draw, nudge, seed)

    def _answer(self, draw: Draw, nudge: float, seed: int) -> list[torch.Tensor]:
        def widen(tensor: torch.Tensor) -> Any:
            return precision.widen(tensor, self.answer_dtype)

        if not self._wide or (self._wide[0] is not draw.weights and (self._wide[0] or draw.weights)):
            self._wide = None
            self.with_weights(draw.weights)
            self._wide = draw.weights, copy.deepcopy(self.model)._apply(widen)
        model, inputs = self._wide[1], map_tensors(widen, self.safe_copy(draw.inputs))
        if nudge:
            inputs = nudged(inputs, nudge, seed)
            model = _with_nudged(model, self.tables, nudge, seed)
        with precision.widened(self.answer_dtype), narrow_types.replayed(self.behaviour.narrow_types), self._filled(0):
            returned = self.runnable(model)(*inputs)
        self._answered = True
        return self.results(returned, inputs)

    def _filled(self, value: int) -> AbstractContextManager[Any]:
        return Filled(value) if self.behaviour.leaves_unwritten else nullcontext()


def nudged(values: list[Any], relative: float, seed: int) -> list[Any]:
    """Each value moved by up to `relative` of itself. A negative `relative` moves them the other way."""
    generators: dict[torch.device, torch.Generator] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(move(torch.view_as_real(tensor.resolve_conj()).contiguous()))
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        generator = generators.setdefault(tensor.device, torch.Generator(tensor.device).manual_seed(seed))
        return torch.empty_like(tensor).uniform_(-1, 1, generator=generator).mul_(relative).add_(1).mul_(tensor)

    return list(map_tensors(move, values))


def _with_nudged(model: torch.nn.Module, names: Collection[str], relative: float, seed: int) -> torch.nn.Module:
    """A model that takes tokens gets its values from its tables."""
    if not names:
        return model
    model = copy.deepcopy(model)
    tables = [weight for name, weight in weights_of(model).items() if name in names]
    for table, moved in zip(tables, nudged(tables, relative, seed + 1), strict=True):
        table.data = moved
    return model
