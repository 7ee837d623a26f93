"""Sorts calls into blocks: by the module's structure, the phase, and the form and layouts of the call."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from kerneltui.runtime.block.describe import UndescribableError
from kerneltui.runtime.block.structure import Structure, index_of, structure_of, without_rates
from kerneltui.runtime.weights import weights_of
from kerneltui.workload.blocks import Phase
from kerneltui.workload.layouts import parts_of
from kerneltui.workload.worker.counters import carry_counters
from kerneltui.workload.worker.forms import Form, Hole
from kerneltui.workload.worker.survey import Call
from kerneltui.workload.worker.watching import CallId

MAX_FORMS = 8  # of the calls to like modules in one phase
_WORD_BREAK = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z0-9]{2})(?=[A-Z][a-z]{2})|(?<=[a-z0-9])(?=[A-Z][a-z])")


@dataclass(frozen=True)
class Instance:
    """What is known of a module once the model is gone."""

    class_name: str
    structure: Structure | str  # or why it has none
    index: int | None
    index_path: tuple[str, ...]
    tensor_paths: dict[str, str]  # from the model, by those from the module, of the tensors that the structure numbers
    frozen: tuple[int, ...]
    plain_tensors: tuple[str, ...]  # the paths of those that are neither parameters nor buffers
    all_bytes: int  # of its tensors
    weight_bytes: int  # that every call reads: of a table, it reads little
    training: bool
    in_eval: tuple[str, ...]  # the paths of its parts, itself included
    in_training: tuple[str, ...]  # likewise, of those that look at their mode
    leaf: bool


@dataclass
class Group:
    """A block, on the way to its problem."""

    instance: Instance  # its first
    phase: Phase
    calls: list[Call]
    name: str = ""
    reason: str = ""  # why it gets no problem
    unpatchable: str = ""  # why a patch would never run its kernel
    samples: list[Call] = field(default_factory=list)  # the calls that are recorded
    served: list[Call] = field(default_factory=list)  # those whose sizes and strides its problem has
    idle: frozenset[str] = frozenset()  # classes of dropouts, if its instances differ in their rates
    counters: tuple[Hole, ...] = ()  # the ints that have become inputs
    within: tuple[str, ...] = ()  # the names of the blocks in whose calls its own are made

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(call.id.path for call in self.calls))

    @property
    def form(self) -> Form:
        form = self.calls[0].form
        assert isinstance(form, Form)
        return form


def read_instances(modules: Mapping[str, torch.nn.Module]) -> tuple[dict[str, Instance], dict[str, torch.Tensor]]:
    """With all their tensors, each under one path."""
    instances: dict[str, Instance] = {}
    named: dict[int, tuple[str, torch.Tensor]] = {}
    modal = set(filter(_is_modal, {type(module) for module in modules.values()}))
    for path, module in modules.items():
        structure: Structure | str
        try:
            structure, tensors = structure_of(module)
        except UndescribableError as error:
            structure, tensors = str(error), {}
        if "forward" in vars(module):
            structure = "its forward was replaced"
        keys = [named.setdefault(id(one), (f"{path}.{key}".lstrip("."), one))[0] for key, one in tensors.items()]
        own = {id(one) for one in weights_of(module).values()}
        parts = [part for part in module.modules() if not isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag)]
        instances[path] = Instance(
            type(module).__name__,
            structure,
            *index_of(module),
            tensor_paths=dict(zip(tensors, keys, strict=True)),
            frozen=tuple(number for number, one in enumerate(tensors.values()) if not one.requires_grad),
            plain_tensors=tuple(key for key, one in tensors.items() if id(one) not in own),
            all_bytes=sum(one.nbytes for one in tensors.values()),
            weight_bytes=sum({id(one): one.nbytes for part in parts for one in part.parameters(False)}.values()),
            training=module.training,
            in_eval=tuple(name for name, part in module.named_modules() if not part.training),
            in_training=tuple(name for name, part in module.named_modules() if part.training and type(part) in modal),
            leaf=next(module.children(), None) is None,
        )
    return instances, dict(named.values())


def _is_modal(kind: type) -> bool:
    """As a patch sees it: by its forward, and by its other methods unless they are PyTorch's."""
    own = [vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    names = {"forward", *(name for held in own for name in held if not name.startswith("__"))}
    methods = (inspect.unwrap(one) for name in names if inspect.isfunction(one := getattr(kind, name, None)))
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))


def group_calls(calls: Sequence[Call], instances: Mapping[str, Instance]) -> list[Group]:
    """In the order of their first calls, which also numbers like names."""
    idle = _idle_classes(calls, instances)
    kinds = _kinds(instances, idle)
    sorted_calls: dict[tuple[int, Phase], dict[object, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for call in calls:
        sorted_calls[kinds[call.id.path], call.phase][
            call.form if isinstance(call.form, str) else id(call.form)
        ].append(call)
    groups = []
    for (_, phase), by_form in sorted_calls.items():
        parts, reason = list(by_form.values()), ""
        if len(parts) > MAX_FORMS:
            reason = (
                f"its arguments take {len(parts)} forms, and the limit is {MAX_FORMS}. Pass what varies as a tensor"
            )
            parts = [[call for part in parts for call in part]]
        else:
            parts = [alike for part in parts for alike in _by_layout(part)]
        for part in parts:
            group = Group(instances[part[0].id.path], phase, part)
            group.reason, group.unpatchable = reason or _reason(group), _unpatchable(group)
            group.counters = () if group.reason else carry_counters(part)
            if any(instances[path].structure != group.instance.structure for path in group.paths):
                group.idle = idle
            groups.append(group)
    _name(groups)
    _nest(groups, calls)
    return groups


def _idle_classes(calls: Sequence[Call], instances: Mapping[str, Instance]) -> frozenset[str]:
    """Those that are only called in eval mode, and then compute nothing."""
    called = [(instances[call.id.path], call.operators) for call in calls]
    working = {one.class_name for one, operators in called if operators or one.training}
    return frozenset(one.class_name for one, _ in called) - working


def _kinds(instances: Mapping[str, Instance], idle: frozenset[str]) -> dict[str, int]:
    """A number that like instances share, since a structure is slow to hash."""
    numbers: dict[object, int] = {}
    kinds = {}
    for path, one in instances.items():
        like = one.structure
        if not isinstance(like, str):
            like = like._replace(template=without_rates(like.template, idle))
        kinds[path] = numbers.setdefault((one.class_name, like, one.in_eval), len(numbers))
    return kinds


def _by_layout(calls: list[Call]) -> list[list[Call]]:
    if isinstance(calls[0].form, str):
        return [calls]
    return [[call for call in calls if call.layouts in part] for part in parts_of([call.layouts for call in calls])]


def _reason(group: Group) -> str:
    instance, form = group.instance, group.calls[0].form
    if isinstance(instance.structure, str):
        return instance.structure
    if isinstance(form, str):
        return form
    if not any(call.operators for call in group.calls):
        return "it computes nothing"
    if not form.inputs:
        return "it takes no tensor"
    if group.phase == "training" and not instance.training:
        return "gradients flow through it in eval mode, and only training mode is judged. Call model.train()"
    return ""


def _unpatchable(group: Group) -> str:
    instance = group.instance
    if group.phase == "training" and instance.in_eval:
        return f"gradients flow through it with {instance.in_eval[0]} in eval mode. Call model.train()"
    if group.phase != "training" and instance.in_training:
        return (
            "it is in training mode with no backward pass. Call eval() on the model or on its frozen parts, or "
            "checkpoint with use_reentrant=False"
        )
    if instance.plain_tensors:  # a kernel may build in their values, and a patch has none to compare them with
        return f"{instance.plain_tensors[0]} is neither a parameter nor a buffer. Give it to register_buffer"
    return ""


def _name(groups: Sequence[Group]) -> None:
    seen: Counter[str] = Counter()
    taken = set()
    for group in groups:
        words = _WORD_BREAK.sub("_", group.instance.class_name)
        stem = re.sub(r"[^a-z0-9]+", "_", words.lower()).strip("_")[:40] or "module"
        stem += "" if group.phase == "forward" else f"_{group.phase}"
        while not group.name or group.name in taken:
            seen[stem] += 1
            group.name = stem if seen[stem] == 1 else f"{stem}_{seen[stem]}"
        taken.add(group.name)


def _nest(groups: Sequence[Group], calls: Sequence[Call]) -> None:
    """By the calls, since the tree of modules misleads: generate() calls a model's encoder from outside the model."""
    names = {call.id: group.name for group in groups for call in group.calls}
    around: dict[CallId, tuple[str, ...]] = {}
    for call in calls:
        around[call.id] = (*around[call.caller], names[call.caller]) if call.caller else ()
    for group in groups:
        group.within = tuple(sorted({name for call in group.calls for name in around[call.id]} - {group.name}))
