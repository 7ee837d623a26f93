"""Times the patched workload beside PyTorch's other forms of it. One counts only if it passes the patch's check."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from kerneltui.judge.worker.common.alarm import alarm
from kerneltui.judge.worker.common.loading import explain
from kerneltui.records.end_to_end import FormRun
from kerneltui.records.errors import InputError
from kerneltui.records.strongest import COMPILE, EAGER
from kerneltui.workload.check_protocol import Findings
from kerneltui.workload.worker.check.answers import Answers
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.clock import gpu_ms, in_turn, is_faster
from kerneltui.workload.worker.check.selection import Patch

_GRAPHS, _AUTOTUNE = "reduce-overhead", "max-autotune"  # the second has CUDA graphs too
_RECOMPILES = 256  # all copies share their classes' code, and so Dynamo's limit on its graphs


class Form(NamedTuple):
    name: str
    mode: str = ""  # of torch.compile
    channels_last: bool = False
    static_cache: bool = False
    step_mode: str = ""  # of transformers' own compilation of the decoding step, if not its default
    untraced: tuple[str, ...] = ()  # submodules that the compiler stays out of
    alone: tuple[str, ...] = ()  # those within them that are compiled each by itself

    @property
    def has_graphs(self) -> bool:
        return self.static_cache or self.mode in (_GRAPHS, _AUTOTUNE)


def _forms(bench: Bench) -> Iterator[Form]:
    if bench.generates:
        # On a GPU, transformers compiles the step by itself once the cache is static, with CUDA graphs.
        yield Form(f"static cache + {COMPILE}", "" if bench.on_gpu else "default", static_cache=True)
        return
    filters = [module.weight for module in bench.model.modules() if isinstance(module, torch.nn.Conv2d)]
    converted = all(weight.is_contiguous(memory_format=torch.channels_last) for weight in filters)
    for layout in ("",) if converted else ("", "channels_last"):
        more = f" + {layout}" * bool(layout)
        if layout:
            yield Form(layout, channels_last=True)
        yield Form(COMPILE + more, "default", bool(layout))
        if bench.on_gpu:
            yield Form(f"{COMPILE} + CUDA graphs{more}", _GRAPHS, bool(layout))


def _autotuned(bench: Bench, best: Form) -> Form:
    """It takes too long to try more than one, so this is like the strongest form so far."""
    name = f"{COMPILE} {_AUTOTUNE}"
    if bench.generates:
        form = Form(f"static cache + {name}", static_cache=True)
        return form._replace(step_mode=_AUTOTUNE) if bench.on_gpu else form._replace(mode=_AUTOTUNE)
    name += " + CUDA graphs" * best.has_graphs + " + channels_last" * best.channels_last
    return best._replace(name=name, mode=_AUTOTUNE if best.has_graphs else f"{_AUTOTUNE}-no-cudagraphs")


def _forms_for_the_patch(best: Form) -> Iterator[Form]:
    """Never another layout, since the kernels were verified on the workload's own."""
    if best.mode and not best.static_cache:
        yield Form(COMPILE, "default")
    if best.mode == _GRAPHS:
        yield Form(f"{COMPILE} + CUDA graphs", _GRAPHS)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _with_static_cache(generate: Callable[..., Any], mode: str = "") -> Callable[..., Any]:
    """Whatever the workload asks for, since it may switch the compiler off. A cache of its own has to stay."""
    how = {"compile_config": sys.modules["transformers"].CompileConfig(mode=mode)} if mode else {}

    def call(*arguments: Any, **options: Any) -> Any:
        cache = {} if options.get("past_key_values") is not None else {"cache_implementation": "static"}
        return generate(*arguments, **options | cache | how | {"disable_compile": False})

    return call


def _in_form(model: Any, form: Form, answers: Answers) -> torch.nn.Module:
    if form.static_cache:
        model.generate = _with_static_cache(model.generate, form.step_mode)
    if form.mode:
        outermost = [model] if answers.first.calls else [model, *model.children()]
        untraced = list(map(model.get_submodule, form.untraced))
        for part in [*outermost, *map(model.get_submodule, form.alone)]:
            if part not in untraced:
                part.forward = torch.compile(part.forward, mode=form.mode)
        for part in untraced:
            part.forward = torch.compiler.disable(part.forward)
    return model  # type: ignore[no-any-return]


def _failure(bench: Bench, answers: Answers, model: torch.nn.Module, floor: float) -> str:
    try:
        comparison = answers.compare(model, floor)
        for _ in range(2):  # a CUDA graph is captured in a later run
            bench.run(model)
    except Exception as error:
        bench.wait()  # raises if the device is lost, which ends the process
        return explain(error, bench.path.name).partition("\n")[0]
    return comparison.words if comparison.excess > 1 else ""


class _Entry(NamedTuple):
    form: Form
    model: torch.nn.Module


@dataclass
class _Contest:
    """The fastest form so far of the workload as it is, and of the patched one."""

    bench: Bench
    answers: Answers
    floor: float
    strongest: _Entry
    ours: _Entry
    notes: list[str]
    runs: dict[str, FormRun] = field(default_factory=dict)

    def try_rival(self, form: Form) -> None:
        bench = self.bench
        model = _in_form(bench.copy(_channels_last) if form.channels_last else bench.copy(), form, self.answers)
        if why := _failure(bench, self.answers, model, self.floor):
            self.notes.append(f"{form.name} does not count: {why}")
            return
        new, old = map(statistics.median, in_turn(bench, [model, self.strongest.model], only_rank=True))
        self.runs[form.name] = FormRun(form.name, new, self.peak_bytes(_Entry(form, model)))
        if new < old:
            self.strongest = _Entry(form, model)

    def try_patched(self, form: Form, patch: Patch, names: Sequence[str]) -> bool:
        """Returns False if the compiler kept a block's kernel from running."""
        model, before = _in_form(patch.on_copy(self.bench, names)[0], form, self.answers), patch.calls(names)
        if why := _failure(self.bench, self.answers, model, self.floor):
            self.notes.append(f"the patched model does not count under {form.name}: {why}")
        elif idle := [name for name, calls in patch.calls(names).items() if calls == before[name]]:
            self.notes.append(f"under {form.name}, {' and '.join(idle)} fell back")
            return False
        elif is_faster(*(times := in_turn(self.bench, [model, self.ours.model], only_rank=True))):
            self.ours = _Entry(form, model)
        else:
            self.notes.append(f"under {form.name} the patched model takes {statistics.median(times[0]):.4g} ms")
        model.zero_grad()
        return True

    def peak_bytes(self, entry: _Entry) -> int | None:
        peak = None if entry.form.has_graphs else self.bench.peak_bytes(entry.model)
        entry.model.zero_grad()
        return peak

    def findings(self, last: bool) -> Findings:
        """Only the `last` say how long the GPU works, since no timing may follow that."""
        bench, ours, eager = self.bench, self.ours, _Entry(Form(EAGER), self.answers.plain)
        error = self.answers.compare(ours.model, self.floor).error
        models = list(dict.fromkeys([ours.model, eager.model, self.strongest.model]))
        times = dict(zip(models, map(statistics.median, in_turn(bench, models)), strict=True))
        best, strongest = min(eager, self.strongest, key=lambda entry: times[entry.model])
        plain, peak_bytes = FormRun(EAGER, times[eager.model], self.peak_bytes(eager)), self.peak_bytes(ours)
        if run := self.runs.get(best.name):
            self.runs[best.name] = replace(
                run, time_ms=times[strongest], gpu_ms=gpu_ms(bench, strongest) if last else None
            )
        return Findings(
            plain.time_ms,
            self.answers.reference_error,
            time_ms=times[ours.model],
            error=error,
            compiled=ours.form.name,
            strongest=best.name,
            strongest_ms=times[strongest],
            notes=tuple(self.notes),
            peak_bytes=peak_bytes,
            gpu_ms=gpu_ms(bench, ours.model) if last else None,
            forms=(plain, *self.runs.values()),
            disturbed=bench.disturbed,
        )


def time_forms(
    bench: Bench,
    answers: Answers,
    patch: Patch,
    names: Sequence[str],
    autotune_seconds: float = 0.0,
    keep: Callable[[Findings], None] = lambda findings: None,
) -> Findings:
    """If torch.compile is the strongest, the patched model is tried under it too, and the faster of the two counts.

    max-autotune comes last. After `autotune_seconds` it ends the process, so `keep` first gets what is known by then.
    """
    torch._dynamo.config.recompile_limit = _RECOMPILES
    patched, floor = patch.on_copy(bench, names)
    if (comparison := answers.compare(patched, floor)).excess > 1:
        raise InputError(f"in a second process, {comparison.words}")
    eager = _Entry(Form(EAGER), answers.plain)
    contest = _Contest(bench, answers, floor, eager, _Entry(Form(""), patched), list(answers.notes))
    for form in _forms(bench):
        contest.try_rival(form)
    if not all(contest.try_patched(form, patch, names) for form in _forms_for_the_patch(contest.strongest.form)):
        # A model may call its layers otherwise while it is traced: transformers then builds a causal mask.
        blocks = patch.paths(patched)
        if callers := tuple(dict.fromkeys(path.partition(".")[0] for path in blocks if "." in path)):
            contest.try_rival(Form(f"{COMPILE} of each block", "default", untraced=callers, alone=blocks))
            around = f"{COMPILE} and torch.compiler.disable on the forward of .{', .'.join(callers)}"
            contest.try_patched(Form(around, "default", untraced=callers), patch, names)
    if autotune_seconds:
        form, so_far = _autotuned(bench, contest.strongest.form), contest.findings(last=False)
        keep(replace(so_far, notes=(*so_far.notes, f"{form.name} gave no result in {autotune_seconds:g} seconds")))
        with alarm(autotune_seconds):
            contest.try_rival(form)
    return contest.findings(last=True)
