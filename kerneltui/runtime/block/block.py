"""What a block's problem and a patch know of the block."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import recorded
from .describe import UndescribableError
from .matching import matcher_of
from .structure import difference, structure_of
from .templates import Scope, build, fill_module, get, put, resolve


class Block:
    """The description is a literal that holds no tensor's values:

    module, weights    the template of an instance, and the layout of each tensor that it numbers
    frozen             the numbers of the parameters that need no gradient
    index, index_path  the first instance's place among its like, and the attribute that tells it
    instances          for a few instances, the key of each of those tensors in the file of weights
    call, inputs       the template of `(args, kwargs)`, and how many tensors it has
    updates, result    what the call changes in its arguments, as (node, key, template), and what it returns
    outputs            the numbers of the tensors in those two that the problem returns
    names              every class that those templates name
    phase, autocast    autocast's dtype, or None
    """

    def __init__(self, description: Mapping[str, Any], beside: str, calls: str, weights: str) -> None:
        """`calls` and `weights` are the files of recorded tensors beside the file `beside`. They may be missing."""
        self.description = description
        self._calls, self._weights = (Path(beside).absolute().with_name(name) for name in (calls, weights))
        self._home, _, self.class_name = description["module"][1].partition(":")
        self.phase: str = description["phase"]
        self.training = self.phase == "training"
        self._autocast = getattr(torch, description["autocast"]) if description["autocast"] else None
        # Reading it costs torch.compile a graph for each layer, and only a call with a cache needs it.
        has_cache = "('own " in repr([description[key] for key in ("call", "result", "updates")])
        self._index_path = description["index_path"] if has_cache else ()
        for name in description["names"]:  # torch.compile cannot trace an import
            resolve(name)
        self._is_call, self._is_result = matcher_of(description["call"]), matcher_of(description["result"])
        self._updates = [(node, key, matcher_of(template)) for node, key, template in description["updates"]]

    # For the problem

    def build(self, model: torch.nn.Module) -> None:
        """The constructor of the problem's `Model`. It draws one of the recorded instances."""
        scope = Scope(self.description["index"], torch.empty(0).device)
        stored = recorded.read(self._weights)
        keys = recorded.draw(self.description["instances"]) if stored else None
        for number, (shape, stride, dtype, is_parameter) in enumerate(self.description["weights"]):
            values = stored[keys[number]] if keys else None
            tensor = recorded.laid_out(shape, stride, getattr(torch, dtype), values, weight=True)
            trains = number not in self.description["frozen"]
            scope.tensors[number] = torch.nn.Parameter(tensor, trains) if is_parameter else tensor
        fill_module(model, self.description["module"], scope)

    def inputs(self, **layouts: tuple[Sequence[int], Sequence[int], torch.dtype]) -> list[torch.Tensor]:
        """Those of one of the recorded calls, in the given shapes, strides and dtypes."""
        calls = recorded.read(self._calls)
        call = recorded.draw(calls) if calls else [None] * len(layouts)
        return [recorded.laid_out(*layout, values) for layout, values in zip(layouts.values(), call, strict=True)]

    def run(self, model: torch.nn.Module, forward: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        """Call the class's own forward as the workload did. Returns the new tensors: one, or a flat tuple."""
        scope = Scope(self._index(model), inputs[0].device)
        scope.tensors = dict(enumerate(inputs))
        args, kwargs = build(self.description["call"], scope)
        if self._autocast:
            with torch.autocast(inputs[0].device.type, self._autocast):
                result = forward(*args, **kwargs)
        else:
            result = forward(*args, **kwargs)
        scope.any_dtype = True
        fits = self._is_result(result, scope)
        for node, key, is_update in self._updates:
            fits = fits and is_update(get(scope.nodes[node], key, scope), scope)
        if not (fits and scope.sizes_agree()):
            raise RuntimeError(f"{self.class_name} gives a result of another form than in the workload")
        outputs = tuple(scope.tensors[number] for number in self.description["outputs"])
        return outputs[0] if len(outputs) == 1 else outputs

    # For a patch

    def mismatch(self, module: torch.nn.Module) -> str:
        """Why the module is not one of this block's instances. Empty if it is. Its mode is not compared."""
        if type(module).__qualname__ != self.class_name:
            return f"it is a {type(module).__qualname__}, and the block is a {self.class_name}"
        try:
            structure, tensors = structure_of(module)
        except UndescribableError as error:
            return str(error)
        if said := difference(self.description["module"], structure.template):
            return said
        for path, wanted, found in zip(tensors, self.description["weights"], structure.weights, strict=True):
            if (wanted[0], wanted[2]) != (found.shape, found.dtype):
                return f"{path} is {found.dtype} {found.shape}, and was {wanted[2]} {wanted[0]}"
        return ""

    def flatten(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor] | None:
        """The problem's inputs, or None for a call of another form. Their shapes and dtypes are not looked at."""
        scope = self._scope(module, args, kwargs)
        return None if scope is None else [scope.tensors[number] for number in range(self.description["inputs"])]

    def restore(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Any) -> Any:
        """What the module's forward returns for a call that `flatten` took, given the problem's outputs for it.

        It also makes the changes that forward makes to its arguments, such as a cache's.
        """
        scope = self._scope(module, args, kwargs)
        assert scope is not None
        given = [outputs] if isinstance(outputs, torch.Tensor) else [one for one in outputs or () if one is not None]
        for number, tensor in zip(self.description["outputs"], given, strict=True):
            if number not in scope.tensors:  # else it is an input that was updated in place
                scope.tensors[number] = tensor
        result = build(self.description["result"], scope)
        for node, key, template in self.description["updates"]:
            put(scope.nodes[node], key, build(template, scope), scope)
        return result

    def _scope(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Scope | None:
        scope = Scope(self._index(module), None, (self._home, type(module).__module__))
        if not self._is_call((tuple(args), dict(kwargs)), scope):
            return None
        for (_, number, _, offset), value in scope.sizes:
            if number not in scope.tensors:  # a counter, which the problem takes as the length of one more input
                length = max(0, value - offset)
                scope.tensors[number] = scope.tensors[0].new_empty_strided((length,), (0,), dtype=torch.uint8)
        if not scope.sizes_agree():
            return None
        scope.device = scope.tensors[0].device
        if self._autocast:
            kind = scope.device.type
            if not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) != self._autocast:
                return None
        return scope

    def _index(self, module: Any) -> int | None:
        for name in self._index_path:
            module = getattr(module, name)
        return module if self._index_path else None
