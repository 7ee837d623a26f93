"""Triton under the real judge: on a GPU, and in Triton's interpreter where there is none."""

import zlib

import pytest

from kerneltui import paths
from kerneltui.runtime.toolchain import find_cuda_tool
from tests.judge.kit import CALL, Court, model, problem
from tests.judge.triton_kit import KERNEL, ONE_FILE, TRAINED_KERNEL, TRAINED_MODEL, needs_triton

pytestmark = needs_triton
SOFTMAX = problem("return torch.softmax(x, -1)", "torch.rand(rows, cols)", rows=5)


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def target(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setenv("TRITON_INTERPRET", "1")
        yield request.param


@pytest.fixture(scope="module")
def court(target):
    with Court(target, SOFTMAX) as court:
        yield court


def compiled(holding=b""):
    files = (paths.cache_dir() / "triton").glob("?" * 64)
    return {path.name for path in files if holding in zlib.decompress(path.read_bytes())}


def test_a_kernel_is_correct_and_its_next_branch_compiles_nothing(court):
    source = KERNEL.replace("rows", "lone_rows")  # tests in other processes fill the same cache
    verdict = court.judge(model(CALL), source)
    assert (verdict.outcome, verdict.reason) == ("correct", ""), verdict
    if court.target == "cuda":
        (kernel,) = verdict.kernels
        assert (kernel.name, kernel.own, kernel.block, kernel.spill_bytes) == ("lone_rows", True, (128, 1, 1), 0), (
            kernel
        )
        assert kernel.registers and verdict.own_share == 1 and verdict.timing.time_ms < 0.1, verdict
        before = compiled(b"lone_rows")
        assert len(before) == 1 and len(compiled()) >= 3  # the driver's module, a launcher and the kernel
        verdict = court.judge(model(CALL), f"# Another idea\n\n{source}")
        assert verdict.outcome == "correct" and compiled(b"lone_rows") == before, verdict


def test_one_file_with_autotune_is_checked_at_each_configuration(court):
    verdict = court.judge(ONE_FILE)
    assert verdict.outcome == "correct", verdict
    assert [check.detail for check in verdict.checks if check.name == "autotune"] == ["2 configurations"]


def test_a_wrong_configuration_fails_though_it_is_not_chosen(court):
    times = "iter(range(1, 99))"  # the first is the fastest
    rigged = f'key=["cols"], do_bench=lambda call, quantiles, times={times}: [next(times)])'
    verdict = court.judge(ONE_FILE.replace("1024", "256").replace('key=["cols"])', rigged))
    assert verdict.outcome == "wrong" and verdict.reason.startswith("autotune: with rows at BLOCK: 256"), verdict


def test_a_stray_write_is_found(court):
    verdict = court.judge(model(CALL), KERNEL.replace("tl.sum(e, 0), inside)", "tl.sum(e, 0), inside | (at == 1290))"))
    assert verdict.outcome == "wrong" and "past the end" in verdict.reason, verdict


def test_a_kernel_that_is_unused_is_rejected(court):
    forward = CALL.replace("return y", "e = (x - x.amax(-1, True)).exp()\nreturn e / e.sum(-1, True)")
    verdict = court.judge(model(forward), KERNEL)
    assert verdict.outcome == "rejected" and "switched off" in verdict.reason, verdict


def test_an_error_names_its_line(court):
    verdict = court.judge(model(CALL), KERNEL.replace("tl.exp(", "tl.tanh("))
    assert "tanh" in verdict.reason and "kernel.py:" in verdict.reason, verdict
    if court.target == "cuda":
        assert verdict.outcome == "build_failed" and "kernel.py:10: e = tl.tanh(" in verdict.reason, verdict


def test_a_new_best_is_sanitized(court):
    if court.target != "cuda" or not find_cuda_tool("compute-sanitizer"):
        pytest.skip("it needs a GPU and compute-sanitizer")
    verdict = court.judge(model(CALL), KERNEL, confirm=True)
    assert (verdict.outcome, verdict.checks[-1].name, verdict.checks[-1].status) == (
        "correct",
        "sanitizer",
        "passed",
    ), verdict.checks[-1]


def test_a_backward_pass_is_judged(target):
    with Court(target, SOFTMAX, backward=True) as court:
        verdict = court.judge(TRAINED_MODEL, TRAINED_KERNEL)
    assert (verdict.outcome, verdict.reason) == ("correct", ""), verdict


# With no GPU, Triton's real compiler runs behind a driver that launches nothing.
WITHOUT_A_DRIVER = """
import types, triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.build import compile_module_from_src

EMPTY = '''#include <Python.h>
static PyModuleDef empty = {PyModuleDef_HEAD_INIT, "empty"};
PyMODINIT_FUNC PyInit_empty(void) { return PyModule_Create(&empty); }'''

class Driver(CudaDriver):
    utils = types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        load_binary=lambda *arguments: (1, 2, 32, 0, 1024),
    )
    get_current_device = get_current_stream = lambda *arguments: 0
    get_current_target = lambda self: GPUTarget("cuda", 90, 32)
    __init__ = lambda self: None

    def launcher_cls(self, source, metadata):
        compile_module_from_src(EMPTY, "empty")
        return lambda *arguments: None

triton.runtime.driver.set_active(Driver())
"""


@pytest.mark.slow
def test_compiling_is_not_charged_and_no_candidate_can_fill_the_cache(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gcc").write_text('#!/bin/sh\nsleep 4\nexec gcc "$@"\n')
    (tmp_path / "bin/gcc").chmod(0o755)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("KERNELTUI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", str(tmp_path / "bin/gcc"))
    kernel = WITHOUT_A_DRIVER + KERNEL.replace("    rows[", "    return rows[")
    telling = "built = kernel.run(x, torch.empty_like(x), *x.shape)\n"
    telling += "raise ValueError(built.asm['cubin'][:4], built.metadata.shared)"
    with Court("cpu", SOFTMAX, timeout=3.5) as court:
        monkeypatch.setenv("TRITON_INTERPRET", "1")  # for the builder alone, since the judge has started
        first = court.judge(model(telling), kernel)
        assert first.reason.startswith("ValueError: (b'\\x7fELF', 16)"), first
        before = compiled()
        assert len(before) == 2
        stamps = [path.stat().st_ino for path in (paths.cache_dir() / "triton").iterdir()]
        assert court.judge(model(telling), f"# Another idea\n\n{kernel}").reason == first.reason
        assert stamps == [path.stat().st_ino for path in (paths.cache_dir() / "triton").iterdir()]
        writing = f"open({str(paths.cache_dir() / 'triton' / min(before))!r}, 'wb')"
        assert court.judge(model(writing), kernel).reason.startswith("PermissionError")
        unknown = court.judge(model(CALL), kernel.replace("tl.exp(", "tl.tanh("))
        line = kernel.splitlines().index("    e = tl.exp(values - tl.max(values, 0))") + 1
        assert unknown.outcome == "build_failed" and f"kernel.py:{line}: e = tl.tanh(" in unknown.reason, unknown
        assembly = 'tl.inline_asm_elementwise("nonsense $0, $1;", "=r,r", [e], tl.float32, True, 1) / tl.sum'
        refused = court.judge(model(CALL), kernel.replace("e / tl.sum", assembly))
        assert refused.outcome == "build_failed" and "nonsense" in refused.reason, refused
