"""The process of `judge.rehearsal`: the candidate runs on the meta device, and Triton compiles but launches nothing."""

import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import msgspec
import torch
from torch.overrides import TorchFunctionMode

from kerneltui.build.candidate import MODEL_FILE
from kerneltui.build.languages import TRITON
from kerneltui.build.languages.native import MAX_ASSEMBLY
from kerneltui.judge.confinement import PROBLEM_FOLDER, enter_sandbox_under_tool
from kerneltui.judge.rehearsal import CANDIDATE_FOLDER, FINDINGS, ORDER, Findings, Order
from kerneltui.judge.worker.common import loading
from kerneltui.judge.worker.common.tensors import tensors_in
from kerneltui.judge.worker.runner.triton import faults, hooks
from kerneltui.problem.points import timed_points
from kerneltui.records.hardware import Device

META = torch.device("meta")


class _AsIfOnCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        named = kwargs or {}
        return func(*args, **named | ({"device": META} if str(named.get("device")).startswith("cuda") else {}))


def _stand_in_for(device: Device, compiled: dict[str, Any]) -> None:
    """Tell Triton and the candidate of a card. Each kernel that Triton would load there is put in `compiled`."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    number = int(device.arch.removeprefix("sm_"))
    limits = {"max_shared_mem": device.shared_bytes_per_block, "multiprocessor_count": device.units}
    driver = object.__new__(CudaDriver)
    vars(driver).update(
        utils=SimpleNamespace(get_device_properties=lambda _: limits, load_binary=lambda *_: (1, 1, 0, 0, 1024)),
        launcher_cls=lambda *_: lambda *_: None,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", number, 32),
        get_active_torch_device=lambda: META,
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.nvidia.dump_ptxas_log = True
    triton.knobs.compilation.listener = lambda metadata, metadata_group, **_: compiled.update(
        {metadata["name"]: (metadata["shared"], Path(metadata_group[f"{metadata['name'][:150]}.ptx"]))}
    )
    card = SimpleNamespace(name=device.name, multi_processor_count=device.units, major=number // 10, minor=number % 10)
    vars(torch.cuda).update(get_device_properties=lambda *_: card, current_device=lambda: 0)
    hooks.compile_through(lambda request: b"")
    hooks.Autotuning()


def _run(order: Order, folder: Path, sizes: Mapping[str, str]) -> None:
    training = order.spec.backward
    problem = loading.run_problem(folder / PROBLEM_FOLDER, sizes)
    if "candidate" not in sys.modules:
        loading.load_kernel(folder / CANDIDATE_FOLDER, order.device.target)
        loading.run_candidate(folder / CANDIDATE_FOLDER)
    model = loading.build_model(sys.modules["candidate"].ModelNew, problem, 0, META, training)
    inputs = loading.draw_inputs(problem, META)
    for tensor in tensors_in(inputs) if training else ():
        tensor.requires_grad_(tensor.is_floating_point())
    with torch.set_grad_enabled(training):
        outputs = [output for output in tensors_in(model(*inputs)) if output.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def _sure_fault(error: Exception, candidate: Path) -> str | None:
    """The errors that neither the missing values nor the missing card can have caused."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    own = Path(last.filename) in (candidate / MODEL_FILE, candidate / TRITON.kernel_file)
    module = getattr(error, "obj", None)
    unknown = isinstance(error, NameError) or (isinstance(module, ModuleType) and module.__name__ == "kernel")
    miscalled = isinstance(error, TypeError | KeyError) and (
        "dynamic_func()" in str(error) or last.name == "_pack_args"
    )
    if (own and unknown) or miscalled:
        return faults.explain(error)
    return faults.compile_fault(error, candidate, Path("/proc/self/fd/2").readlink())


def main() -> None:
    folder, compiled = Path.cwd(), dict[str, Any]()
    order = msgspec.json.decode((folder / ORDER).read_bytes(), type=Order)
    enter_sandbox_under_tool(order.spec, folder)
    _stand_in_for(order.device, compiled)
    sizes, ranges = loading.main_sizes(order.spec), order.spec.problem.ranges
    points = [{name: str(size) for name, size in point.items()} for point in timed_points(ranges)] if ranges else [{}]
    fault = stopped = ""
    for point in points:  # the largest is last, so its kernels are those that are shown
        try:
            with torch.no_grad(), _AsIfOnCuda():
                _run(order, folder, sizes | point)
        except Exception as error:
            where = "".join(f"at {name}={size}: " for name, size in point.items())
            fault = where + sure if (sure := _sure_fault(error, folder / CANDIDATE_FOLDER)) else ""
            stopped = faults.explain(error)
            break
    assembly = "\n".join(ptx.read_text().partition("\t.section\t.debug")[0] for _, ptx in compiled.values())
    found = Findings(fault, stopped, {name: shared for name, (shared, _) in compiled.items()}, assembly[:MAX_ASSEMBLY])
    (folder / FINDINGS).write_bytes(msgspec.json.encode(found))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
