"""Replaces the forward of an instance, and puts it back. Its class, weights and submodules stay as they are."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

PACKAGE = __name__.rsplit(".", 3)[0]
# What transformers keeps in a model for generate(). Its forward reads none of them.
_FOR_GENERATE = ("generation_config", "_cache", "_compiled_call", "_last_compile_config", "_previous_max_cache_length")


class FallbackWarning(UserWarning):
    """A call ran the module's own forward, not the kernel."""


class FrozenError(RuntimeError):
    """A frozen model was called after a change of its weights."""


@functools.cache
def block(name: str) -> Any:
    """The `served` module of a block."""
    served = importlib.import_module(f"{PACKAGE}.blocks.{name}.runtime.patch.served")
    served.raise_as(FallbackWarning, FrozenError)
    return served


class Swap:
    """All that a patch keeps in one module. The module's `_kernel_patched` names what no match compares."""

    def __init__(self, module: Any, blocks: Sequence[Any]) -> None:
        self.served = [block.Served(module) for block in blocks]
        methods = [_apply, _load_from_state_dict, _replicate_for_data_parallel, __getstate__]
        own: dict[str, Any] = {method.__name__: MethodType(method, module) for method in methods}
        own |= {"forward": MethodType(_forward_for(module.__class__), module), "_kernel_swap": self}
        own |= {"_kernel_frozen": 0, "_kernel_drawn_from": {}}
        self.forward, self.names = own["forward"], (*own, "_kernel_patched")
        unread = _FOR_GENERATE if "generation_config" in vars(module) else ()
        vars(module).update(own, _kernel_patched=(*self.names, *unread))

    def freeze(self, module: torch.nn.Module, mode: bool) -> None:
        edition = sum(served.freeze(module, mode) for served in self.served)
        vars(module)["_kernel_frozen"] = edition if mode else 0

    def undo(self, module: torch.nn.Module) -> None:
        """A wrapper that someone has put around our forward stays, and reaches the module's own through it."""
        for served in self.served:
            served.end(module)
        attributes = vars(module)
        for name in self.names:
            if name != "forward" or attributes.get(name) is self.forward:
                attributes.pop(name, None)


@functools.cache
def _forward_for(kind: Any) -> Callable[..., Any]:
    def forward(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (swap := getattr(module, "_kernel_swap", None)) is not None:
            blamed, refusal = swap.served[0], None
            for served in swap.served:
                ran, result = served.call(module, arguments, keywords)
                if ran:
                    return result
                if result is not None and (refusal is None or refusal.cause == "call"):
                    blamed, refusal = served, result
            blamed.fall_back(refusal, all(served.is_prefill(arguments, keywords) for served in swap.served))
        return type(module).forward(module, *arguments, **keywords)

    vars(forward)["__wrapped__"] = kind.forward  # generate() and tracers read the arguments' names there
    return forward


def _apply(module: Any, *arguments: Any, **keywords: Any) -> Any:
    result = type(module)._apply(module, *arguments, **keywords)
    for served in module._kernel_swap.served:
        served.changed(module)
    return result


def _load_from_state_dict(module: Any, *arguments: Any, **keywords: Any) -> None:
    for served in module._kernel_swap.served if module._kernel_frozen else ():
        served.loading(module)
    type(module)._load_from_state_dict(module, *arguments, **keywords)


def __getstate__(module: Any) -> Any:
    """A copy or a pickle is not patched. A shallow one would otherwise run the original in its own place."""
    kind: Any = type(module)
    state = kind.__getstate__(module)
    if not isinstance(state, dict):
        return state
    ours = set(module._kernel_swap.names) - ({"forward"} if _is_wrapped(module) else set())
    return {name: value for name, value in state.items() if name not in ours}


def _replicate_for_data_parallel(module: Any) -> Any:
    replica = type(module)._replicate_for_data_parallel(module)
    for name in module._kernel_swap.names:
        vars(replica).pop(name, None)
    return replica


def _is_wrapped(module: Any) -> bool:
    return vars(module).get("forward") is not module._kernel_swap.forward


def swaps_in(model: torch.nn.Module) -> list[tuple[torch.nn.Module, Swap]]:
    """Those of this package."""
    return [(module, swap) for module in model.modules() if isinstance(swap := vars(module).get("_kernel_swap"), Swap)]


def is_taken(module: torch.nn.Module) -> bool:
    """Whether something else has replaced its forward, such as another patch or a hook of accelerate's."""
    attributes = vars(module)
    if "forward" not in attributes or isinstance(attributes.get("_kernel_swap"), Swap):
        return False
    return bool(attributes["forward"] != MethodType(type(module).forward, module))


def swap_in(model: torch.nn.Module, blocks: Sequence[Any], frozen: bool) -> list[int]:
    """Returns how many instances each block has. One that is patched already is only frozen again, or thawed."""
    counts = [0] * len(blocks)
    for module in list(model.modules()):
        claimed = [block for block in blocks if block.claims(module)]
        if claimed and not is_taken(module):
            counts = [count + (block in claimed) for count, block in zip(counts, blocks, strict=True)]
            if "_kernel_swap" not in vars(module):
                Swap(module, claimed)
    for module, swap in swaps_in(model):
        swap.freeze(module, frozen)
    return counts
