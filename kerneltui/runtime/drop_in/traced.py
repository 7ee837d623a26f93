"""A call under torch.compile or torch.export: one operator for each shape.

Whether the module and the call are the verified ones is decided while tracing, so the compiler's guards hold it. The
operator needs nothing but its arguments, so a saved program runs it in any process that has imported the package.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from . import admission, operators
from .description import Description
from .dynamic import as_called, exporting, in_ranges, integers_in, is_ranged, tensor_count
from .expected import Lookups
from .fallbacks import Refusal, at_trace_time, note_fallback
from .frozen import Stamp
from .instance import Instance, Tensors, scratch_inputs
from .nests import gather, layouts, output_leaves, with_leaves
from .operators import apart, kept_for
from .points import Numbers
from .ranged import numbers_of
from .shapes import LOOKUPS, SHAPES, VerifiedShape
from .sources import BACKWARD, MANIFEST, ON_GPU, PACKAGE, RANGES
from .traced_training import traced_training
from .turns import capturing

_MOST_HELD_SIZES = 64  # each loads the kernel's library once more
_held_sizes: set[Numbers] = set()


def traced_call(
    model: Any, inputs: Sequence[Any], lookups: Lookups = LOOKUPS, like: admission.LikeModules = admission.like_modules
) -> Any:
    """The operator's result, or a Refusal."""
    by_dynamo = torch.compiler.is_dynamo_compiling()
    if refusal := admission.context_refusal(exporting=not by_dynamo):
        return refusal
    tensors = gather(inputs)
    dynamic = not by_dynamo and not all(type(size) is int for tensor in tensors for size in tensor.shape)
    if dynamic and not RANGES:
        return Refusal("inputs", "it is exported with a dynamic size, and the kernel was verified for fixed ones")
    if BACKWARD and exporting():
        return Refusal("transform", "it is being exported, and a program cannot hold a kernel that trains")
    description = Description(model, lookups)
    shapes = like(model, description)
    also = () if by_dynamo else (FakeTensor, FunctionalTensor)
    if isinstance(shapes, Refusal):
        return shapes
    shape = admission.like_call(shapes[:1] if dynamic else shapes, description, inputs, also, in_ranges)
    if isinstance(shape, Refusal):
        return shape
    state = [*description.weights.values(), *description.constants.values()]
    given = [*tensors, *state]
    if shape.reads_values:
        return Refusal(
            "transform", "it is being compiled, and the sizes of its outputs may depend on its inputs' values"
        )
    if any(output.layout is None or output.offset is not None for output in shape.outputs):
        return Refusal("transform", "it is being compiled, and an operator cannot return a number or an input's view")
    for place in shape.written:
        if any(tensors[place] is other for other in [*given[:place], *given[place + 1 :]]):
            return Refusal("inputs", "an input that is updated in place is given twice, and was verified apart")
    cause, detail = _readiness(shape.index, given[0].device)
    if cause:
        return Refusal(cause, detail)
    if BACKWARD:
        return traced_training(shape, inputs, given)
    integers = [integers_in(shape, inputs)] if is_ranged(shape) else []
    fresh = iter(output_leaves(_OPERATORS[shape.index](*tensors, *integers, state, model._kernel_frozen)))
    leaves = [next(fresh) if output.source is None else given[output.source] for output in shape.outputs]
    return with_leaves(shape.result, iter(leaves))


@at_trace_time
def _readiness(index: int, device: torch.device) -> tuple[str, ...]:
    refusal = apart(lambda: admission.device_refusal(index, device), device)
    return tuple(refusal) if refusal else ("", "")


def _sizes_to_hold(shape: VerifiedShape, device: torch.device) -> Numbers:
    """Where the compiler makes CUDA graphs, each size of the ranges gets an instance of its own."""
    if not (is_ranged(shape) and _compiler_makes_graphs(device)):
        return ()
    sizes = numbers_of(shape.inputs)
    if len(_held_sizes) < _MOST_HELD_SIZES:
        _held_sizes.add(sizes)
    return sizes if sizes in _held_sizes else ()


def _compiler_makes_graphs(device: torch.device) -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if ON_GPU else None
    return trees is not None and trees.get_manager(device.index, create_if_none_exists=False) is not None


def _instance(shape: VerifiedShape, tensors: Tensors, state: Tensors, frozen: int) -> Instance | Refusal:
    weights, constants = state[: len(shape.weights)], state[len(shape.weights) :]
    kept, device = kept_for(weights), [*tensors, *weights][0].device
    if frozen:
        kept.stamp = kept.stamp or Stamp(weights)
        kept.stamp.require(weights)
    sizes = _sizes_to_hold(shape, device)
    if instance := kept.instances.find(shape, device, weights, frozen, sizes):
        return instance.refusal(shape, tensors, constants) or instance

    def make() -> Instance | Refusal:
        made = kept.instances.make(shape, device, weights, frozen, {}, sizes)
        while ON_GPU and isinstance(made, Instance) and made.setting_up and not made.refusal(shape, tensors, constants):
            made(shape, scratch_inputs(shape, tensors), weights, constants, counted=False)
        return made

    made = make() if capturing() or not ON_GPU else apart(make, device)
    if isinstance(made, Refusal):
        return made
    made.warm_reference(shape, tensors, constants)  # torch's libraries start up for each thread
    return made.refusal(shape, tensors, constants) or made


def _parted(shape: VerifiedShape, arguments: Sequence[Any]) -> tuple[Tensors, Sequence[Any], Tensors, int]:
    """An operator's input tensors, the integers that follow a range, the state, and the number it is frozen under."""
    *tensors, state, frozen = arguments
    return (tensors[:-1], tensors[-1], state, frozen) if is_ranged(shape) else (tensors, (), state, frozen)


def _run(main: VerifiedShape, *arguments: Any) -> Any:
    tensors, integers, state, frozen = _parted(main, arguments)
    if isinstance(shape := operators.admitted(main, tensors, integers, state), Refusal):
        return _fall_back(as_called(main, integers), shape, tensors, state)
    if isinstance(instance := _instance(shape, tensors, state, frozen), Refusal):
        return _fall_back(shape, instance, tensors, state)
    count = len(shape.weights)
    return _returned(shape, instance(shape, tensors, state[:count], state[count:]), [*tensors, *state])


def _fall_back(shape: VerifiedShape, refusal: Refusal, tensors: Tensors, state: Tensors) -> Any:
    note_fallback(*refusal)
    if refusal.cause == "slower":  # on every call at such a size, so it must not cost a copy of the module
        result = kept_for(state).reference(shape, state).forward(*shape.nested(tensors))
    else:
        result = shape.run_reference(tensors, state)
    return _returned(shape, output_leaves(result), [*tensors, *state], may_share=True)


def _returned(shape: VerifiedShape, leaves: list[Any], given: Tensors, may_share: bool = False) -> Any:
    """An operator returns only new tensors, each dense and at the start of its own memory."""
    fresh = [leaf for leaf, output in zip(leaves, shape.outputs, strict=True) if output.source is None]
    if is_ranged(shape):
        return _one_or_all(operators.as_promised(fresh, operators.output_orders(shape, given[0].device), given))
    for place, leaf in enumerate(fresh):
        dense = leaf.is_contiguous() or layouts(leaf).span == leaf.numel()
        if leaf.storage_offset() or not dense or (may_share and len(fresh) > 1):
            fresh[place] = leaf.clone()
    return _one_or_all(fresh)


def _one_or_all(outputs: Tensors) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def _differentiate(shape: VerifiedShape, keys: Any, *arguments: Any) -> Any:
    """A saved program that is asked for gradients gets them from the reference."""
    tensors, integers, state, _ = _parted(shape, arguments)
    if refusal := admission.transform_refusal() or admission.gradient_refusal([*tensors, *state]):
        return _fall_back(as_called(shape, integers), refusal, tensors, state)
    with torch._C._AutoDispatchBelowAutograd():
        return _OPERATORS[shape.index].redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _fake(shape: VerifiedShape, *arguments: Any) -> Any:
    tensors, integers, state, _ = _parted(shape, arguments)
    like, *_ = given = [*tensors, *state]
    for place in shape.written:  # the compiler would part them before the operator could see it
        if any(_overlap(given[place], other) for other in [*given[:place], *given[place + 1 :]]):
            raise RuntimeError(f"{PACKAGE} cannot be compiled for an input that it updates and that overlaps another")
    if is_ranged(shape):
        return _one_or_all(operators.fake_outputs(shape, tensors, integers, state))
    promised = operators.output_layouts(shape.index, like.device)
    return _returned(shape, [like.new_empty_strided(it.shape, it.strides, dtype=it.dtype) for it in promised], given)


def _overlap(*pair: torch.Tensor) -> bool:
    if pair[0].untyped_storage()._cdata != pair[1].untyped_storage()._cdata:
        return False
    starts = [tensor.storage_offset() * tensor.element_size() for tensor in pair]
    ends = [start + layouts(tensor).span * tensor.element_size() for start, tensor in zip(starts, pair, strict=True)]
    return bool(max(starts) < min(ends))


def _define(shape: VerifiedShape) -> Any:
    inputs = "".join(f"Tensor{f'(a{n}!)' if n in shape.written else ''} input{n}, " for n in range(tensor_count(shape)))
    outputs = ", ".join("Tensor" for output in shape.outputs if output.source is None)
    return operators.define(
        f"forward_{MANIFEST['problem_digest']}_{shape.index}",
        f"({inputs}{'SymInt[] integers, ' * is_ranged(shape)}Tensor[] state, int frozen) -> ({outputs})",
        operators.TAGS,
        *(functools.partial(function, shape) for function in (_run, _fake, _differentiate)),
    )


_OPERATORS = {} if BACKWARD else {shape.index: _define(shape) for shape in SHAPES}
