"""The candidate, on the user's weights."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from .. import binding
from ..instances import unused_copy
from ..weights import pair, weights_of
from .admission import device_refusal
from .description import Description
from .fallbacks import Refusal
from .nests import fresh_copy, gather, layouts, output_leaves
from .points import Numbers
from .shapes import Output, VerifiedShape
from .sources import MANIFEST, ON_GPU, RANGES, candidate_at, construct, private_candidate, problem_at
from .turns import capturing, turns_on

ALIGNMENT = 64  # bytes. Kernels were judged on whole allocations, and may load wide vectors from them.
_MOST_PLACES = 32
_CHANGES_WEIGHTS: bool = MANIFEST["changes_weights"]
_KEEPS_WEIGHTS: bool = MANIFEST["keeps_weights"] or _CHANGES_WEIGHTS
Tensors = Sequence[torch.Tensor]


def addresses(tensors: Tensors) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


users_of = torch._C._storage_Use_Count
ALONE = users_of(storage_of(_tensor := torch.empty(1, device="cpu")))  # the users of memory that one tensor has


class Instance:
    """One instance of the candidate, tied to one shape or to the ranges, and to the memory of one set of weights.

    Its parameters lie in that memory, so it follows every write, recorded by torch or not. A candidate that keeps what
    it made from them runs each call on an unused copy, as it did in the judge, unless it is frozen. One that is given
    `sizes` serves no others of the ranges, so its scratch never moves and a CUDA graph may hold it.
    """

    def __init__(
        self,
        shape: VerifiedShape,
        device: torch.device,
        weights: Tensors,
        frozen: bool,
        drawn: Mapping[str, bytes],
        sizes: Numbers = (),
    ) -> None:
        self.shape, self.addresses = shape, addresses(weights)
        self.captured = False  # a CUDA graph goes on using its memory
        self.ranged = bool(RANGES) and shape.index == 0 and not sizes
        self.capturable = not (shape.constants or self.ranged)  # constants' values are compared on the host
        self.device, self.turns = device, turns_on(device)
        self._weights = [weight.detach() for weight in weights]  # held, so that no other tensor gets their addresses
        self._apart: set[tuple[int, ...]] = set()  # addresses of inputs that were seen not to overlap
        self.turns.outlast(self)

        # What is packed once may lie in globals, where another instance would overwrite it.
        private = frozen and _KEEPS_WEIGHTS
        kind = private_candidate(shape.index, device, self) if private else candidate_at(shape.index, device, *sizes)
        model = self.turns.run(lambda kind: construct(kind, shape.index, device, drawn), kind)
        given, own = dict(zip(shape.weights, self._weights, strict=True)), weights_of(model)
        places = pair(given, own)
        self._unplaced = [name for name in given if name not in places and name not in shape.unread]
        self._copied = [
            (own[place], given[name]) for name, place in places.items() if not share(own[place], given[name])
        ]
        self.packed = frozen and (_KEEPS_WEIGHTS or bool(self._copied))  # it holds the weights as they once were
        self._repacks = _KEEPS_WEIGHTS and not frozen
        if frozen:
            self._copy_weights()
            self._copied = []
        self._model = model = model if self._repacks else unused_copy(model, _CHANGES_WEIGHTS)
        self._forward: Callable[..., Any] = model if model._forward_hooks or model._forward_pre_hooks else model.forward
        self._constants: list[torch.Tensor] = []
        if shape.constants:  # as the judge's reference had them, when its candidate was made like this one
            reference = construct(problem_at(shape.index).Model, shape.index, device, drawn)
            self._constants = list(Description(reference).constants.values())
        self._calls_until_usual = 1 if self._repacks else 2  # a kept instance may set things up in its first
        self.simple = False  # `launch` may stand in for `refusal` and `__call__`, on aligned inputs

    @property
    def setting_up(self) -> bool:
        return self._calls_until_usual > 0

    def refusal(self, shape: VerifiedShape, tensors: Tensors, constants: Tensors) -> Refusal | None:
        """What only the memory of a call's input tensors and constants can tell."""
        if self._unplaced:
            return Refusal("weights", f"the kernel has no place for {self._unplaced[0]}, and so cannot follow it")
        if self.ranged and capturing():
            return Refusal("capture", "a CUDA graph is being captured, and a kernel for ranges may move its scratch")
        if not self.capturable and capturing():
            remedy = ". It packs its weights on each call: .freeze() ends that" if self._repacks else ""
            return Refusal("capture", f"a CUDA graph is being captured, and the call waits for the GPU{remedy}")
        if shape.written and not self._lie_apart(shape, tensors):
            return Refusal("inputs", "an input that is updated in place overlaps another, and was verified apart")
        for name, given, wanted in zip(self.shape.constants, constants, self._constants, strict=True):
            if not torch.equal(given.to(wanted.device), wanted):
                return Refusal("module", f"{name} holds other values than those that the kernel was verified with")
        return None

    def _lie_apart(self, shape: VerifiedShape, tensors: Tensors) -> bool:
        """A decoding step has hundreds of tensors, and gets them at the same few addresses over and over."""
        if (places := tuple(addresses(tensors))) in self._apart:
            return True
        if overlapping(shape, [*tensors, *self._weights]):
            return False
        if not self.ranged:  # so the sizes are always the same
            self._apart = {places, *(self._apart if len(self._apart) < _MOST_PLACES else ())}
        return True

    def __call__(
        self, shape: VerifiedShape, tensors: Tensors, weights: Tensors, constants: Tensors, counted: bool = True
    ) -> list[Any]:
        """Runs the kernel on a call's input tensors. Returns a leaf for each of the shape's outputs."""
        result = self.turns.run(lambda tensors: self._careful_launch(shape, tensors, constants, counted), tensors)
        leaves = self._own_outputs(shape, output_leaves(result), [*tensors, *weights, *constants])
        as_it_came = isinstance(shape.result, Output) and shape.result.source is None and leaves[0] is result
        plain = self.capturable or (self.ranged and not shape.constants)
        self.simple = as_it_came and plain and not (shape.written or self.setting_up)
        return leaves

    def _careful_launch(self, shape: VerifiedShape, tensors: Tensors, constants: Tensors, counted: bool) -> Any:
        aligned = [fresh_copy(tensor) if tensor.data_ptr() % ALIGNMENT else tensor for tensor in tensors]
        inputs = shape.nested(aligned)
        if self.setting_up and not capturing():
            result = self._early_launch(inputs, counted)
            if not self.setting_up:
                self.warm_reference(shape, tensors, constants)
        else:
            result = self.launch(inputs, counted)
        for place in shape.written:
            if aligned[place] is not tensors[place]:
                tensors[place].copy_(aligned[place])
        if shape.written:
            torch.autograd.graph.increment_version([tensors[place] for place in shape.written])
        return result

    def _early_launch(self, inputs: Sequence[Any], counted: bool) -> Any:
        """The first usual call shows whether such calls wait for the GPU, which would break a capture."""
        usual = self._calls_until_usual == 1
        with ExitStack() as stack:
            waits = stack.enter_context(_noting_waits()) if usual and ON_GPU else []
            result = self.launch(inputs, counted)
        self._calls_until_usual -= 1
        self.capturable = self.capturable and not waits
        if usual and not self._repacks:
            _settle(self._model)
        return result

    def launch(self, inputs: Sequence[Any], count: int = 1) -> Any:
        """The candidate's own result. Only in a turn."""
        self.turns.calls += count
        if self.turns.in_graph:
            self.captured = True
        if self._copied:
            self._copy_weights()
        if self._repacks:
            return unused_copy(self._model, _CHANGES_WEIGHTS)(*inputs)
        return self._forward(*inputs)

    def launch_at(self, shape: VerifiedShape, inputs: Sequence[Any]) -> Any:
        """A simple call in the ranges. At some size the candidate may return a number, or an input's memory."""
        result = self.turns.run(self.launch, inputs)
        if type(result) is torch.Tensor and users_of(storage_of(result)) == ALONE:
            return result
        return self._own_outputs(shape, output_leaves(result), [*gather(inputs), *self._weights])[0]

    def _copy_weights(self) -> None:
        for own, given in self._copied:
            own.copy_(given)

    def _own_outputs(self, shape: VerifiedShape, leaves: list[Any], given: list[torch.Tensor]) -> list[Any]:
        """An output shares memory with what the reference's does, and with nothing else."""
        alone = all(type(leaf) is torch.Tensor and users_of(storage_of(leaf)) == ALONE for leaf in leaves)
        suspects = () if alone and set(map(id, leaves)).isdisjoint(map(id, given)) else given
        taken = {tensor.untyped_storage().data_ptr() for tensor in suspects}
        for place, (leaf, output) in enumerate(zip(leaves, shape.outputs, strict=True)):
            if output.layout is None:
                leaves[place] = output.number(leaf) if output.number else leaf
            elif output.source is not None:
                leaves[place] = source = given[output.source]
                if output.offset is not None:
                    start = source.storage_offset() + output.offset
                    leaves[place] = source.as_strided(output.layout.shape, output.layout.strides, start)
            elif not isinstance(leaf, torch.Tensor):  # the judge takes a number for a tensor of one element
                leaves[place] = torch.tensor(leaf, dtype=output.layout.dtype, device=self.device)
            elif (start := leaf.untyped_storage().data_ptr()) in taken:
                leaves[place] = fresh_copy(leaf)
            else:
                taken.add(start)
        return leaves

    def warm_reference(self, shape: VerifiedShape, tensors: Tensors, constants: Tensors) -> None:
        """A capture that is refused runs the reference, whose libraries cannot start up then."""
        if ON_GPU and not self.capturable:
            with suppress(torch.OutOfMemoryError), torch.no_grad():
                shape.run_reference(scratch_inputs(shape, tensors), [*self._weights, *constants])


def overlapping(shape: VerifiedShape, tensors: Tensors) -> bool:
    """Whether an input that is updated in place shares memory with another of these."""
    sizes = [it.nbytes if it.is_contiguous() else layouts(it).span * it.itemsize for it in tensors]
    written, any_end, written_end = set(shape.written), 0, 0
    for start, place, size in sorted(zip(addresses(tensors), range(len(sizes)), sizes, strict=True)):
        if size and start < (any_end if place in written else written_end):
            return True
        if (end := start + size) > any_end:
            any_end = end
        if place in written and end > written_end:
            written_end = end
    return False


def scratch_inputs(shape: VerifiedShape, tensors: Tensors) -> list[torch.Tensor]:
    """For a call that must leave no trace."""
    return [fresh_copy(tensor) if place in shape.written else tensor for place, tensor in enumerate(tensors)]


def share(own: torch.Tensor, given: torch.Tensor) -> bool:
    """Put the candidate's weight in the user's memory. If that cannot be, it has to be copied for each call."""
    alike = (own.dtype, own.device, own.stride()) == (given.dtype, given.device, given.stride())
    if not alike or given.data_ptr() % ALIGNMENT:
        return False
    with torch.no_grad():  # unlike an assignment to .data, this takes a weight that was made in inference mode
        own.set_(given.untyped_storage(), given.storage_offset(), given.shape, given.stride())
    return True


def _settle(model: torch.nn.Module) -> None:
    """Makes the calls of an instance cheaper, once it has set itself up and nobody changes it any more."""
    for parameter in model.parameters():
        binding.pin(parameter)
    for module in model.modules():  # nn.Module takes a microsecond to find each of these outside its __dict__
        parts = {**module._parameters, **module._modules}
        module.__dict__.update({name: part for name, part in parts.items() if part is not None})


@contextmanager
def _noting_waits() -> Iterator[list[Any]]:
    with warnings.catch_warnings(record=True) as waits, ExitStack() as stack:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")  # torch has no other way to tell
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield waits


class Instances:
    """The instances that serve one module."""

    def __init__(self) -> None:
        self._live: dict[Hashable, Instance] = {}
        self._retired: list[Instance] = []  # captured ones, for as long as a graph may replay them

    def find(
        self, shape: VerifiedShape, device: torch.device, weights: Tensors, frozen: int, sizes: Numbers = ()
    ) -> Instance | None:
        instance = self._live.get(_key(shape, frozen, sizes))
        return instance if instance and instance.device == device and instance.addresses == addresses(weights) else None

    def make(
        self,
        shape: VerifiedShape,
        device: torch.device,
        weights: Tensors,
        frozen: int,
        drawn: Mapping[str, bytes],
        sizes: Numbers = (),
    ) -> Instance | Refusal:
        if capturing():
            return Refusal("capture", "a CUDA graph is being captured, and the model was not called like this before")
        if refusal := device_refusal(shape.index, device):
            return refusal
        key = _key(shape, frozen, sizes)
        self.drop(lambda instance: instance is self._live.get(key) or instance.addresses != addresses(weights))
        self._live[key] = instance = Instance(shape, device, weights, bool(frozen), drawn, sizes)
        return instance

    def drop(self, unwanted: Callable[[Instance], bool] = lambda instance: True) -> None:
        for key, instance in list(self._live.items()):
            if unwanted(instance):
                self._live.pop(key, None)
                self._retired += [instance] if instance.captured else []

    def packed_in_graph(self) -> bool:
        """Whether a CUDA graph replays the weights as they were packed."""
        return any(instance.captured and instance.packed for instance in self._live.values())


def _key(shape: VerifiedShape, frozen: int, sizes: Numbers) -> Hashable:
    """Scratch that was made in inference mode cannot be written outside of it."""
    return shape.index, frozen, sizes, torch.is_inference_mode_enabled()
