import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from kerneltui.cli import cli
from kerneltui.cli.doctor.machine import Folder, Gpu, Machine, Tool
from kerneltui.cli.doctor.models import check_models
from kerneltui.cli.doctor.quick import quick_check
from kerneltui.cli.doctor.rules import examine, intended_target
from kerneltui.cli.doctor.trial import profiler
from kerneltui.records.errors import KerneltuiError
from tests.endpoint import Endpoint

H100 = Gpu("GPU 0", "H100", "sm_90")
DISK = Folder("sessions", "/data", "KERNELTUI_HOME", 100 << 30)
HEALTHY = Machine(
    driver="580.1",
    driver_cuda=(13, 0),
    has_card=True,
    gpus=(H100,),
    torch="2.11.0+cu130",
    torch_cuda=(13, 0),
    nvcc=Tool("/cuda/nvcc", (13, 0), "nvcc"),
    nvcc_archs=("sm_75", "sm_90", "sm_120"),
    cxx=Tool("/bin/g++", (12, 2), "g++ 12.2.0"),
    landlock=6,
    folders=(DISK,),
)
NO_DRIVER = {"driver": "", "driver_cuda": (), "gpus": ()}


def test_a_healthy_machine_passes_every_rule():
    assert {finding.status for finding in examine(HEALTHY, "cuda")} == {"ok"}


@pytest.mark.parametrize(
    ("fault", "check", "status", "fix"),
    [
        (NO_DRIVER, "driver", "failed", "--gpus all"),
        (NO_DRIVER | {"driver_outdated": True}, "driver", "failed", "Reboot"),
        ({"wsl": True}, "driver", "failed", "--target cpu"),
        ({"gpus": (), "without_slices": (1,)}, "GPU", "failed", "nvidia-smi mig -i 1"),
        ({"seccomp": False}, "sandbox", "failed", "libseccomp2"),
        ({"nvcc": Tool("/cuda/nvcc", (11, 8))}, "nvcc", "failed", "a newer"),
        ({"nvcc": Tool("/cuda/nvcc", (10, 1)), "nvcc_archs": ()}, "nvcc", "failed", "a newer"),
        ({"gpus": (), "visible": "7"}, "GPU", "failed", "Unset it"),
        ({"gpus": ()}, "GPU", "failed", "scheduler"),
        ({"gpus": (replace(H100, exclusive=True),)}, "compute mode", "failed", "nvidia-smi -i 0 -c DEFAULT"),
        ({"gpus": (H100, Gpu("GPU 1", "H100", exclusive=True))}, "compute mode", "warning", "-i 1"),
        ({"torch": "2.9.1"}, "torch", "failed", "torch>=2.11"),
        ({"torch_cuda": ()}, "torch's CUDA", "failed", "CUDA build"),
        ({"torch_cuda": (13, 0), "driver_cuda": (12, 8)}, "torch's CUDA", "failed", "torch for CUDA 12"),
        ({"nvcc": None}, "nvcc", "failed", "cccl]==13.0.*"),
        ({"nvcc": None, "torch_cuda": (12, 8)}, "nvcc", "failed", "CUDA 12.8 toolkit"),
        ({"torch_cuda": (12, 8), "driver_cuda": (12, 8)}, "nvcc", "failed", "CUDA 12 toolkit"),
        ({"nvcc": Tool("/cuda/nvcc", (12, 4))}, "nvcc", "warning", "==13.0.*"),
        ({"gpus": (Gpu("GPU 0", "V100", "sm_70"),)}, "nvcc", "failed", "an older"),
        ({"gpus": (Gpu("GPU 0", "B300", "sm_103"),)}, "nvcc", "failed", "a newer"),
        ({"cxx": None}, "compiler", "failed", "apt install g++"),
        ({"cxx": Tool("/bin/g++", (9, 4), "g++ 9.4.0")}, "compiler", "warning", "g++ 11"),
        ({"landlock": 0}, "sandbox", "warning", "5.13"),
        ({"folders": (replace(DISK, free_bytes=1 << 20),)}, "disk", "failed", "KERNELTUI_HOME"),
        ({"folders": (replace(DISK, free_bytes=500 << 20),)}, "disk", "warning", "KERNELTUI_HOME"),
        ({"folders": (replace(DISK, writable=False),)}, "disk", "failed", "KERNELTUI_HOME"),
    ],
)
def test_each_fault_comes_with_its_fix(fault, check, status, fix):
    first = next(finding for finding in examine(replace(HEALTHY, **fault), "cuda") if finding.status != "ok")
    assert (first.check, first.status) == (check, status)
    assert fix in first.fix


def test_a_card_without_a_driver_is_a_fault_and_no_card_is_not():
    assert intended_target(replace(HEALTHY, **NO_DRIVER)) == "cuda"
    assert intended_target(replace(HEALTHY, **NO_DRIVER, has_card=False)) == "cpu"
    assert intended_target(replace(HEALTHY, gpus=(), visible="")) == "cpu"


def test_ncu_without_permission_gets_the_driver_option():
    assert "NVreg_RestrictProfilingToAdminUsers=0" in profiler(installed=True, read_counters=False, root=False).fix
    assert profiler(installed=True, read_counters=True, root=False).status == "ok"


def doctor(*arguments):
    result = CliRunner().invoke(cli, ["doctor", "--target", "cpu", "--json", *arguments], catch_exceptions=False)
    return result.exit_code, {line["check"]: line for line in map(json.loads, result.stdout.splitlines())}


def test_doctor_builds_and_launches_here():
    status, found = doctor()
    assert (status, found["build and launch"]["status"], found["model"]["status"]) == (0, "ok", "note")


def test_a_compiler_without_openmp_fails_the_real_build(tmp_path, monkeypatch):
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\n[ "$1" = --version ] && exec g++ "$1"\necho "fatal error: omp.h not found"; exit 1')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    status, found = doctor()
    assert (status, found["build and launch"]["status"]) == (1, "failed")
    assert "OpenMP" in found["build and launch"]["fix"]


def test_the_quick_check_refuses_a_home_that_is_a_file(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELTUI_HOME", str(tmp_path / "file/home"))
    with pytest.raises(KerneltuiError, match="Set KERNELTUI_HOME"):
        quick_check("cpu")


async def test_models_are_checked_for_key_name_and_context_at_no_cost(monkeypatch):
    offered = [{"id": "long", "max_model_len": 131072}, {"id": "short", "max_model_len": 4096}]
    with Endpoint(lambda *_: "", offered, key="the-right-key") as endpoint:
        monkeypatch.setenv("OPENAI_API_KEY", "the-right-key")
        long, short = [finding async for finding in check_models(["long", "short"], endpoint.url)]
        (missing,) = [finding async for finding in check_models(["lonk"], endpoint.url)]
        monkeypatch.setenv("OPENAI_API_KEY", "a-wrong-secret-key")
        (refused,) = [finding async for finding in check_models(["long"], endpoint.url)]
    (dead,) = [finding async for finding in check_models(["long"], "http://127.0.0.1:9/v1")]
    assert long.status == "ok" and "131,072" in long.detail
    assert short.status == "warning" and "4,096" in short.detail
    assert missing.status == "warning" and "long" in missing.fix
    assert refused.status == "failed" and "OPENAI_API_KEY" in refused.fix and "a-wrong-secret" not in str(refused)
    assert dead.status == "failed" and "server is up" in dead.fix
    assert endpoint.requests == []


async def test_broken_settings_are_a_finding(tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text('modle = "x"')
    monkeypatch.setenv("KERNELTUI_SETTINGS", str(tmp_path / "settings.toml"))
    (finding,) = [finding async for finding in check_models([], None)]
    assert (finding.check, finding.status) == ("settings", "failed")
    assert "'model'" in finding.fix
