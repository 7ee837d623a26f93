"""One call of the candidate in the present folder, for compute-sanitizer and Nsight Compute to watch."""

import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from kerneltui.judge.confinement import enter_sandbox_under_tool
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.nvidia_tools import FINISHED, LOADED, READY, UNDER_LOAD, WARM_UP
from kerneltui.judge.worker.common import loading
from kerneltui.judge.worker.common.step import Step
from kerneltui.judge.worker.common.step_requests import fresh_request, trainable_in, usual_request
from kerneltui.judge.worker.common.tensors import map_tensors, same_bytes, strided_copy, tensors_in
from kerneltui.judge.worker.runner.triton import hooks
from kerneltui.judge.worker.runner.triton.cache import CompileCache
from kerneltui.problem.points import awkward_point, timed_points
from kerneltui.runtime.weights import give_weights, pair, weights_of

_SETTLING_SECONDS, _MOST_LOAD_SECONDS = 0.5, 2.0


def main() -> None:
    folder, device = Path.cwd(), torch.device("cuda", 0)
    spec = msgspec.json.decode((folder / "spec.json").read_bytes(), type=JudgeSpec)
    enter_sandbox_under_tool(spec, folder)
    torch.set_grad_enabled(False)
    (folder / READY).touch()
    while (folder / READY).exists():
        time.sleep(0.01)
    sizes, ranges = loading.main_sizes(spec), spec.problem.ranges
    sanitized = [timed_points(ranges)[0], awkward_point(ranges)] if ranges and WARM_UP not in sys.argv else []
    others = [
        loading.run_problem(folder / "problem", sizes | {name: str(size) for name, size in point.items()})
        for point in sanitized
    ]
    problem = loading.run_problem(folder / "problem", sizes)  # last, so that `import problem` gives this one
    if hooks.may_use_triton(folder / "candidate"):
        hooks.compile_through(CompileCache().get)
        hooks.Autotuning()
    loading.load_kernel(folder / "candidate", "cuda")
    kind = loading.run_candidate(folder / "candidate").ModelNew
    model = loading.build_model(kind, problem, 0, device, spec.backward)
    reference = loading.build_model(problem.Model, problem, 0, device, spec.backward)
    give_weights(model, weights_of(reference))
    run: Callable[..., Any] = model
    calls = [loading.draw_inputs(one, device) for one in others or [problem]]
    if spec.backward:
        run = Step(model, device, names=pair(weights_of(reference), weights_of(model)))
        for inputs in calls:
            usual = usual_request(reference, trainable_in(reference), inputs, device)
            inputs.append(fresh_request(usual, weights_of(reference), device))
    del reference
    updates_inputs = WARM_UP in sys.argv and warm_up(run, calls[0])
    torch.cuda.empty_cache()  # ncu saves the process's memory before it replays a launch
    with torch.cuda.profiler.profile():
        for inputs in calls:
            run(*inputs)
        torch.cuda.synchronize()
    print(FINISHED, flush=True)
    if UNDER_LOAD in sys.argv:
        keep_busy(lambda: run(*(map_tensors(strided_copy, calls[0]) if updates_inputs else calls[0])), folder / LOADED)


def warm_up(run: Callable[..., Any], inputs: list[Any]) -> bool:
    """A first call, which may repack weights, on copies. Returns whether it changed them."""
    copies = map_tensors(strided_copy, inputs)
    run(*copies)
    return not all(map(same_bytes, tensors_in(inputs), tensors_in(copies)))


def keep_busy(call: Callable[[], object], marker: Path) -> None:
    """Call after call. The marker is there from when the clock has settled until the engine has read the card."""
    started, marked, queued = time.monotonic(), False, deque[torch.cuda.Event]()
    while (seconds := time.monotonic() - started) < _MOST_LOAD_SECONDS and (not marked or marker.exists()):
        if not marked and seconds > _SETTLING_SECONDS:
            marker.touch()
            marked = True
        call()
        queued.append(torch.cuda.Event())
        queued[-1].record()
        if len(queued) > 2:  # a long queue would have to be waited for at the end
            queued.popleft().synchronize()
    marker.unlink(missing_ok=True)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
