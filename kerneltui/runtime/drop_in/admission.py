"""Decides whether a call is one that the judge verified. Dynamo traces these functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.utils._device import DeviceContext

from .autocast import changes_nothing
from .description import Description
from .fallbacks import Refusal, at_trace_time
from .nests import fits, gather, shown
from .ranged import RANGED
from .shapes import SHAPES, VerifiedShape
from .sources import BACKWARD, DEFAULT_DTYPE, MANIFEST, ON_GPU, PACKAGE, TARGET, Reference, candidate_at

LikeModules = Callable[[torch.nn.Module, Description], list[VerifiedShape] | Refusal]
_C = torch._C
_function_modes, _dispatch_modes = _C._len_torch_function_stack, _C._len_torch_dispatch_stack
_default_dtype, _deterministic = torch.get_default_dtype, _C._get_deterministic_algorithms
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)  # only Dynamo gives a tensor the last type
_USES_TF32: bool = MANIFEST["reference_uses_tf32"]


def settings_refusal() -> Refusal | None:
    """Torch's switches that change what the reference computes."""
    autocast = _C._is_any_autocast_enabled() and torch.is_autocast_enabled(TARGET)
    if autocast and not (BACKWARD and changes_nothing(torch.get_autocast_dtype(TARGET))):
        return Refusal("autocast", "autocast is on, and the kernel was verified without it")
    if torch.get_default_dtype() != DEFAULT_DTYPE:
        got = torch.get_default_dtype()
        return Refusal("settings", f"the default dtype is {got}, and the kernel was verified with {DEFAULT_DTYPE}")
    if torch.are_deterministic_algorithms_enabled():
        return Refusal("settings", "deterministic algorithms are demanded, and the kernel was not verified to be one")
    if _USES_TF32 and not _allows_tf32():
        return Refusal("settings", "TF32 is switched off, and the kernel was verified against PyTorch with TF32")
    return None


@at_trace_time
def _allows_tf32() -> bool:
    precision = _C._get_fp32_precision_getter
    return precision("cuda", "conv") == "tf32" or precision("cuda", "matmul") == "tf32"


def transform_refusal() -> Refusal | None:
    if _C._are_functorch_transforms_active():
        return Refusal("transform", "a torch.func transform is active, and the kernel was verified for plain calls")
    if forward_ad._current_level >= 0:
        return Refusal("gradients", "forward-mode gradients are on, and the kernel has no derivative")
    return None


def context_refusal(exporting: bool = False) -> Refusal | None:
    """All outside the module that bears on a call. While `exporting`, the modes in force are torch.export's own."""
    around_backward = BACKWARD and (_global_backward_hooks or _global_backward_pre_hooks)
    if _global_forward_hooks or _global_forward_pre_hooks or around_backward:
        return Refusal("module", "a hook is registered for all modules, and the kernel was verified without one")
    for place in range(0 if exporting else _C._len_torch_function_stack()):
        mode = _C._get_function_stack_at(place)
        if not (isinstance(mode, DeviceContext) and mode.device.type in ("cpu", TARGET)):
            return _mode_refusal(mode)
    if not (exporting or torch.compiler.is_dynamo_compiling()):
        if _C._get_tracing_state():
            return Refusal("transform", "torch.jit is tracing, and cannot record the kernel")
        for place in range(_C._len_torch_dispatch_stack()):
            if not getattr(mode := _C._get_dispatch_stack_at(place), "only_observes", False):
                return _mode_refusal(mode)
    return transform_refusal() or settings_refusal()


def context_is_plain() -> bool:
    """A quicker `not context_refusal()`, for a call whose dispatch keys are those of one that was admitted.

    Autocast, torch.jit's tracer and torch.func show in those keys.
    """
    return (
        not (_global_forward_hooks or _global_forward_pre_hooks or _function_modes() or _dispatch_modes())
        and forward_ad._current_level < 0
        and _default_dtype() is DEFAULT_DTYPE
        and not _deterministic()
        and (not _USES_TF32 or _allows_tf32())
    )


def _mode_refusal(mode: object) -> Refusal:
    return Refusal("transform", f"{type(mode).__name__} intercepts torch's operations, and would not see the kernel")


def like_modules(model: torch.nn.Module, description: Description) -> list[VerifiedShape] | Refusal:
    """The shapes that were verified for a module such as this one."""
    if name := _overridden(type(model)):
        return Refusal("module", f"{type(model).__name__} overrides {name}, and the kernel was verified without that")
    differences = [shape.facts.difference(description.facts) for shape in SHAPES]
    shapes = [shape for shape, difference in zip(SHAPES, differences, strict=True) if not difference]
    if not shapes:
        return Refusal("module", differences[0] if differences else "the reference has hooks of its own")
    return in_verified_mode(shapes, description)


def in_verified_mode(shapes: list[VerifiedShape], description: Description) -> list[VerifiedShape] | Refusal:
    if BACKWARD:
        for path, module in description.modules.items():
            if not module.training:
                part = path.rstrip(".") or "the model"
                return Refusal("eval", f"{part} is in eval mode, and the kernel was verified after .train()")
        return shapes
    for path in shapes[0].modal:
        if description.modules[path].training:
            part = path.rstrip(".") or "the model"
            return Refusal("training", f"{part} is in training mode, and the kernel was verified after .eval()")
    return shapes


@at_trace_time
def _overridden(kind: type) -> str:
    """Something of the reference's that a subclass of ModelNew replaces. Its forward may, since that calls ours."""
    added = [base for base in kind.__mro__ if base not in Reference.__mro__]
    names = [name for base in added for name in vars(base) if name != "forward" and not name.startswith("__")]
    return next((name for name in names if hasattr(Reference, name) and not hasattr(torch.nn.Module, name)), "")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has an address."""
    return type(tensor) in _PLAIN_TENSORS and tensor.layout == torch.strided


def _kind_refusal(tensors: Sequence[torch.Tensor], also: tuple[type, ...]) -> Refusal | None:
    """Tensors whose memory does not simply hold their values."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TENSORS and type(tensor) not in also:
            return Refusal("tensor type", f"it got a {type(tensor).__name__}, and was verified for plain tensors")
        lazy = not torch.compiler.is_dynamo_compiling() and (tensor.is_neg() or tensor.is_conj())
        if lazy or tensor.layout != torch.strided or tensor.is_nested:
            return Refusal("tensor type", "it got a sparse, nested or lazily negated tensor, and not a plain one")
    return None


def gradient_refusal(tensors: Sequence[torch.Tensor]) -> Refusal | None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return Refusal("gradients", "they are needed, and the kernel has no backward. To infer, use torch.no_grad()")
    return None


def _untrained_refusal(shape: VerifiedShape, tensors: Sequence[torch.Tensor]) -> Refusal | None:
    count = len(tensors) - len(shape.weights) - len(shape.constants)
    names = [*[f"input {place}" for place in range(count)], *shape.weights, *shape.constants]
    for place, tensor in enumerate(tensors if torch.is_grad_enabled() else ()):
        if tensor.requires_grad and place not in shape.trained and names[place] not in shape.unread:
            return Refusal("gradients", f"{names[place]} needs one, and the kernel was verified without that")
    return None


def like_call(
    shapes: list[VerifiedShape],
    description: Description,
    inputs: Sequence[Any],
    also: tuple[type, ...] = (),
    in_ranges: Callable[[Sequence[Any]], VerifiedShape | Refusal] | None = None,
) -> VerifiedShape | Refusal:
    """The one of these shapes that the call has. `also` are a tracer's own types of tensor, and `in_ranges` is
    its own test of the ranges."""
    placed = [*gather(inputs), *description.weights.values()]
    tensors = [*placed, *description.constants.values()]
    if refusal := _kind_refusal(tensors, also):
        return refusal
    if RANGED is not None and shapes[0].index == 0:
        found = (in_ranges or RANGED.shape_of)(inputs)
        if not isinstance(found, Refusal) and not _misfit(description, found):
            matches = [found]
        else:
            matches = [shape for shape in shapes[1:] if fits(inputs, shape.inputs)]
            if isinstance(found, Refusal) and not matches:
                return found
            matches += [] if isinstance(found, Refusal) else [found]
    else:
        matches = [shape for shape in shapes if fits(inputs, shape.inputs)]
    if not matches:
        verified = " or ".join([shown(shape.inputs) for shape in shapes])
        return Refusal("inputs", f"it got {shown(inputs)}, and the kernel was verified for {verified}")
    misfits = [_misfit(description, shape) for shape in matches]
    if all(misfits):
        return Refusal("weights", misfits[0])
    shape = matches[misfits.index("")]
    refusal = _untrained_refusal(shape, tensors) if BACKWARD else gradient_refusal(tensors)
    return refusal or placement_refusal(placed) or shape


def _misfit(description: Description, shape: VerifiedShape) -> str:
    for given, verified in ((description.weights, shape.weights), (description.constants, shape.constants)):
        for name, layout in verified.items():
            if not fits(given[name], layout):
                return f"{name} is {shown(given[name])}, and the kernel was verified for {shown(layout)}"
    return ""


def placement_refusal(tensors: Sequence[torch.Tensor]) -> Refusal | None:
    """For inputs and weights. A constant does not move with its module, so it may be anywhere."""
    if not tensors:
        return Refusal("device", "no input or weight says on which device to run")
    for tensor in tensors:
        if tensor.device.type != TARGET or tensor.device != tensors[0].device:
            return Refusal("device", f"it got a tensor on {tensor.device}, and all must be on one {TARGET} device")
    return None


@functools.cache
def device_refusal(index: int, device: torch.device) -> Refusal | None:
    """Loads the candidate for that shape and device, which may build it. Not for Dynamo to trace."""
    if not MANIFEST["judged"]:
        remedy = f"Run `kerneltui rejudge {MANIFEST['session']}`, then export again"
        return Refusal("unjudged", f"the kernel passed only an older, weaker set of checks. {remedy}")
    if ON_GPU and not torch.cuda.is_available():
        return Refusal("device", "torch sees no GPU")
    if ON_GPU and (name := torch.cuda.get_device_name(device)) not in MANIFEST["devices"]:
        remedy = f"python -m {PACKAGE}.check --accept"
        return Refusal(
            "device", f"it is on {name}, and was verified on {', '.join(MANIFEST['devices'])}. Run `{remedy}`"
        )
    with _Caught() as caught:
        candidate_at(index, device)
    return Refusal("build", caught.message) if caught.message else None


class _Caught:
    """Like `suppress(Exception)`, and keeps the message."""

    message = ""

    def __enter__(self) -> "_Caught":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self.message = f"{kind.__name__}: {error}" if isinstance(error, Exception) else ""
        return bool(self.message)
