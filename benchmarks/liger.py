"""The exported best kernels of the shipped training searches, in turn with Liger's and with eager PyTorch.

    pip install liger-kernel
    python benchmarks/liger.py [SESSION.ktui ...]

Needs a GPU. Times are of forward and backward by the judge's clock, with no charge for Python. Exits with 1 on a miss.
"""

import asyncio
import importlib
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from liger_kernel.ops import LigerFusedAddRMSNormFunction
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

from kerneltui import paths
from kerneltui.export.formats import export
from kerneltui.hardware.locks import DeviceLock
from kerneltui.judge.placement import choose_cards
from kerneltui.judge.worker.accuracy import compare
from kerneltui.judge.worker.accuracy.reference.training import open_reference
from kerneltui.judge.worker.common.step import Step
from kerneltui.judge.worker.device import BACKENDS
from kerneltui.judge.worker.timing import medians
from kerneltui.store.file import SessionFile

CALLS = 20
LEAST_MEAN, LEAST_AT_A_SIZE, MOST_MEMORY = 1.2, 0.95, 1 / 3
LIGER = {
    "add_rmsnorm": lambda model, x, residual: LigerFusedAddRMSNormFunction.apply(
        x, residual, model.norm.weight, model.norm.eps, 0.0, "llama", False
    ),
    "linear_cross_entropy": lambda model, hidden, labels: LigerFusedLinearCrossEntropyLoss()(
        model.head.weight, hidden, labels
    ),
}


async def exported(path, folder):
    """The session, and the package of its best kernel."""
    async with await SessionFile.open(path, writable=False) as file:
        session = await file.load()
        await export("module", [file], folder, package=f"best_{session.problem.name}")
    importlib.invalidate_caches()
    return session, importlib.import_module(f"best_{session.problem.name}")


def at_one_size(name, package, sizes, backend, lock):
    """The milliseconds and the peak bytes of each contender."""
    reference = open_reference(paths.shipped("problems") / name, sizes, backend, backward=True)
    with backend.device:
        ours = package.ModelNew(*reference.problem.get_init_inputs()).train()
    ours.load_state_dict(reference.model.state_dict())
    steps = {
        "kernel": Step(ours, backend.device),
        "Liger": reference.runnable(reference.model, lambda *inputs: LIGER[name](reference.model, *inputs)),
        "eager": reference.with_weights({}),
    }
    inputs = reference.draw().inputs
    for contender, step in steps.items():
        error = max(compare.measure(*pair).overall for pair in zip(step(*inputs), steps["eager"](*inputs), strict=True))
        assert error < 0.05, f"{contender} is {error:.1e} off"
    peaks = {contender: backend.peak_bytes(lambda step=step: step(*inputs)) for contender, step in steps.items()}
    series = {contender: medians.Series() for contender in steps}
    with lock.held("alone"):
        clock_ms = medians.empty_clock_ms(backend)
        for _ in range(medians.WARM_UP + CALLS):
            for contender, step in steps.items():
                series[contender].call(backend, step, inputs)
    return {contender: medians.interval(one.times, clock_ms).median for contender, one in series.items()}, peaks


def measure(path, folder, backend, lock):
    """Whether the kernel meets its target."""
    session, package = asyncio.run(exported(path, folder))
    name, gains = session.problem.name, []
    print(f"{name}, {session.best}")
    for point in session.baseline.timed_sizes or [{}]:
        with lock.held("shared"):
            times, peaks = at_one_size(name, package, {key: str(value) for key, value in point.items()}, backend, lock)
        gains.append(times["Liger"] / times["kernel"])
        cells = [f"{contender} {ms:.4g} ms, {peaks[contender] / 2**20:,.0f} MiB" for contender, ms in times.items()]
        print(f"  {point or ''} {'; '.join(cells)}; {gains[-1]:.2f} times Liger")
    assert not package.stats()["fallback"], package.stats()
    mean, memory = statistics.geometric_mean(gains), peaks["kernel"] / peaks["eager"]
    print(f"  {mean:.2f} times Liger, in {memory:.0%} of eager's memory")
    if name == "add_rmsnorm":
        return mean >= LEAST_MEAN and min(gains) >= LEAST_AT_A_SIZE
    return memory <= MOST_MEMORY


def main():
    sessions = [Path(given).absolute() for given in sys.argv[1:]]
    sessions = sessions or [paths.shipped("sessions") / f"{name}.ktui" for name in LIGER]
    backend, lock = BACKENDS["cuda"](), DeviceLock(choose_cards((0,))[0].uuid)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        met = [measure(path, Path(folder), backend, lock) for path in sessions]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
