"""The header library's blocks: built here, and checked against torch where there is a GPU."""

import hashlib
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kerneltui.build.builder import Builder, can_build
from kerneltui.build.headers import headers_of, library
from kerneltui.hardware import cpu, nvml
from kerneltui.records.candidate import Candidate
from kerneltui.records.hardware import Device
from kerneltui.search import prompts
from tests.build.blocks.sources import SOURCES


def test_a_kernel_carries_the_headers_that_it_reaches_and_no_other():
    assert headers_of("#include <cuda.h>") == {}
    assert list(headers_of('#include "kt/v1/mma.cuh"')) == ["include/kt/v1/core.cuh", "include/kt/v1/mma.cuh"]
    carried = {Path(name).stem for name in headers_of("#define HEADER <kt/v1/gemm.cuh>\n#include HEADER")}
    assert carried == {"core", "pipeline", "wgmma", "wgmma_forms", "gemm"}
    assert headers_of("#include <kt/../../headers.py>") == {}


def test_a_released_version_never_changes():
    """Stored kernels include it by name. Put a change into a new folder, such as kt/v2."""
    text = "".join(text for name, text in library().items() if name.startswith("kt/v1/"))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "c01a3f058cae0303"


def test_no_tuned_macro_can_replace_a_name_in_a_header():
    code = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", "".join(library().values()))
    assert re.findall(r"\b(?!KT_|CU_|CUDA_)[A-Z][A-Z0-9_]*\b", code) == []


async def test_an_unknown_header_is_named_and_a_changed_one_is_built_again(monkeypatch):
    builder, kernel = Builder(cpu.describe()), '#include <kt/v0/one.cuh>\nextern "C" int one() { return ONE; }'
    reason = (await builder.build(Candidate("", kernel))).failure.reason
    assert "has no kt/v0/one.cuh. It has kt/v1/core.cuh" in reason
    built = set()
    for value in (1, 2):
        monkeypatch.setitem(library(), "kt/v0/one.cuh", f"#define ONE {value}")
        built.add((await builder.build(Candidate("", kernel))).library)
    assert len(built - {b""}) == 2


@pytest.mark.slow
@pytest.mark.skipif(not can_build("cuda"), reason="needs nvcc")
async def test_the_example_in_the_prompt_builds():
    [example] = re.findall(r"```cuda\n(.*?)```", Path(prompts.__file__).with_name("library.md").read_text(), re.S)
    build = await Builder(Device("cuda", "test", "sm_90")).build(Candidate("", example))
    assert not build.failure, build.log
    assert [kernel.name for kernel in build.kernels] == ["kt::gemm_kernel<BiasRelu, __half, __half, 0, 0, 256, 2>"]


@pytest.mark.slow
@pytest.mark.skipif(not can_build("cuda"), reason="needs nvcc")
@pytest.mark.parametrize("case", SOURCES)
async def test_a_block_builds_without_spills_or_serialized_products(case):
    device = Device("cuda", "test", "sm_80" if case == "warps" else "sm_90")
    build = await Builder(device).build(Candidate("", SOURCES[case]))
    assert not build.failure, build.log
    assert not re.findall(r".*(?:warning|\(C75\d\d\)).*", build.log)
    assert build.kernels and not any(kernel.spill_bytes for kernel in build.kernels)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The exit status and output of every case. They run at once, and one that hangs is ended."""
    if nvml.arch(nvml.cards()[0]) != "sm_90":
        pytest.skip("needs a Hopper GPU")
    folder, runs, results = tmp_path_factory.mktemp("blocks"), {}, {}
    for case in SOURCES:
        with (folder / case).open("w") as log:
            command = [sys.executable, "-u", "-m", "tests.build.blocks.against_torch", case]
            runs[case] = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=log, stderr=log)
    deadline = time.monotonic() + 40 * max(1, len(SOURCES) / cpu.cores())
    for case, run in runs.items():
        try:
            status = run.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            run.kill()
            run.wait()
            status = "hung"
        results[case] = status, (folder / case).read_text()
    return results


@pytest.mark.gpu
@pytest.mark.parametrize("case", SOURCES)
def test_a_block_agrees_with_torch(case, outcomes):
    status, output = outcomes[case]
    if status:
        pytest.fail(f"{status}\n{output[-5000:]}", pytrace=False)
    assert "right" in output
