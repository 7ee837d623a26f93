"""Times the patched workload beside PyTorch's other forms of it. One counts only if it passes the patch's check."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from kerneltui.judge.worker.common.loading import explain
from kerneltui.records.end_to_end import FormRun
from kerneltui.records.errors import InputError
from kerneltui.records.strongest import COMPILE, EAGER
from kerneltui.workload.check_protocol import Findings
from kerneltui.workload.worker.check.answers import Answers
from kerneltui.workload.worker.check.bench import Bench
from kerneltui.workload.worker.check.clock import gpu_ms, in_turn, is_faster
from kerneltui.workload.worker.check.selection import Patch

_GRAPHS = "reduce-overhead"
_RECOMPILES = 256  # all copies share their classes' code, and so Dynamo's limit on its graphs


class Form(NamedTuple):
    name: str
    mode: str = ""  # of torch.compile
    channels_last: bool = False
    static_cache: bool = False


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


def _forms_for_the_patch(best: Form) -> Iterator[Form]:
    """Never another layout, since the kernels were verified on the workload's own."""
    if best.mode and not best.static_cache:
        yield Form(COMPILE, "default")
    if best.mode == _GRAPHS:
        yield Form(f"{COMPILE} + CUDA graphs", _GRAPHS)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _with_static_cache(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever the workload asks for, since it may switch the compiler off. A cache of its own has to stay."""

    def call(*arguments: Any, **options: Any) -> Any:
        cache = {} if options.get("past_key_values") is not None else {"cache_implementation": "static"}
        return generate(*arguments, **options | cache | {"disable_compile": False})

    return call


def _in_form(model: Any, form: Form, answers: Answers) -> torch.nn.Module:
    if form.static_cache:
        model.generate = _with_static_cache(model.generate)
    if form.mode:
        for part in [model] if answers.first.calls else [model, *model.children()]:
            part.forward = torch.compile(part.forward, mode=form.mode)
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


def time_forms(bench: Bench, answers: Answers, patch: Patch, names: Sequence[str]) -> Findings:
    """If torch.compile is the strongest, the patched model is tried under it too, and the faster of the two counts."""
    torch._dynamo.config.recompile_limit = _RECOMPILES
    patched, floor = patch.on_copy(bench, names)
    if (comparison := answers.compare(patched, floor)).excess > 1:
        raise InputError(f"in a second process, {comparison.words}")
    notes, best, strongest = list(answers.notes), Form(EAGER), answers.plain
    runs: dict[str, FormRun] = {}
    for form in _forms(bench):
        model = _in_form(bench.copy(_channels_last) if form.channels_last else bench.copy(), form, answers)
        if why := _failure(bench, answers, model, floor):
            notes.append(f"{form.name} does not count: {why}")
            continue
        new, old = map(statistics.median, in_turn(bench, [model, strongest], only_rank=True))
        graphs = form.static_cache or form.mode == _GRAPHS
        runs[form.name] = FormRun(form.name, new, None if graphs else bench.peak_bytes(model))
        model.zero_grad()
        best, strongest = (form, model) if new < old else (best, strongest)

    ours, our_form = patched, Form("")
    for form in _forms_for_the_patch(best):
        compiled = _in_form(patch.on_copy(bench, names)[0], form, answers)
        if why := _failure(bench, answers, compiled, floor):
            notes.append(f"the patched model does not count under {form.name}: {why}")
            continue
        new_times, old_times = in_turn(bench, [compiled, ours], only_rank=True)
        if is_faster(new_times, old_times):
            ours, our_form, comparison = compiled, form, answers.compare(compiled, floor)
        else:
            notes.append(f"under {form.name} the patched model takes {statistics.median(new_times):.4g} ms")

    models = list(dict.fromkeys([ours, answers.plain, strongest]))
    times = dict(zip(models, map(statistics.median, in_turn(bench, models)), strict=True))
    if times[answers.plain] <= times[strongest]:
        best, strongest = Form(EAGER), answers.plain
    plain = FormRun(EAGER, times[answers.plain], bench.peak_bytes(answers.plain))
    peak_bytes = None if our_form.mode == _GRAPHS else bench.peak_bytes(ours)
    if best.name in runs:
        runs[best.name] = replace(runs[best.name], time_ms=times[strongest], gpu_ms=gpu_ms(bench, strongest))
    return Findings(
        times[answers.plain],
        answers.reference_error,
        time_ms=times[ours],
        error=comparison.error,
        compiled=our_form.name,
        strongest=best.name,
        strongest_ms=times[strongest],
        notes=tuple(notes),
        peak_bytes=peak_bytes,
        gpu_ms=gpu_ms(bench, ours),
        forms=(plain, *runs.values()),
    )
