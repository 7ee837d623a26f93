"""The shipped problems and their bank entries."""

import asyncio
import random
import shutil
import subprocess
import tomllib

import pytest
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.bank.entries import read_bank
from kerneltui.bank.task import task_of
from kerneltui.build.builder import Builder, can_build
from kerneltui.build.candidate import load_candidate
from kerneltui.build.directives import misfit, parse_directives
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from kerneltui.problem.source import load_problem, shipped_problems
from kerneltui.records.config import SearchConfig
from kerneltui.records.events import CATEGORIES
from kerneltui.records.hardware import Device

PROBLEMS = paths.shipped("problems")

# Small, and no multiple of any vector or tile, so that every tail runs.
AWKWARD_SIZES = {
    "add_rmsnorm": "width=77",
    "attention": "batch=1,heads=3,length=19,head_dim=21",
    "conv2d": "batch=2,out_channels=11,height=31,width=43",
    "conv_relu_pool": "batch=2,out_channels=11,height=35,width=43",
    "decode_attention": "batch=1,heads=6,kv_heads=2,head_dim=21",
    "layernorm": "batch=3,features=3,height=11,width=13",
    "linear_cross_entropy": "tokens=13,width=37,vocabulary=45",
    "matmul_fp16": "M=13,K=37,N=45",
    "matmul_fp32": "M=13,K=37,N=45",
    "mlp_norm": "rows=7,features=21,hidden=35",
    "softmax": "rows=5,cols=4099",
}
MOST_CHANGED = 4
WITHOUT_AVX = "#undef __AVX__\n#undef __AVX512F__\n"


def entries(problem, target):
    return sorted(path.parent for path in (PROBLEMS / problem / target).glob("*/entry.toml"))


def label_of(folder):
    return tomllib.loads((folder / "entry.toml").read_text())


def candidates(problem, target):
    return {folder.name: load_candidate(folder, target) for folder in entries(problem, target)}


def changed_entries():
    """Those that differ from the main branch of the clone's origin, or that git does not know yet."""

    def git(*arguments):
        done = subprocess.run(["git", *arguments], cwd=PROBLEMS, capture_output=True, text=True)
        return done.stdout.split("\n")[:-1] if done.returncode == 0 else []

    if not shutil.which("git"):
        return []
    base = git("merge-base", "HEAD", "origin/main") or ["HEAD"]
    files = git("ls-files", "--others", "--exclude-standard") + git("diff", "--name-only", "--relative", *base)
    return list(dict.fromkeys((PROBLEMS / name).parent for name in files if not name.endswith(".toml")))


def sampled(folders, count):
    """As parameters. All are slow but the changed ones, up to MOST_CHANGED, and `count` others, drawn with a seed.

    Judging one over a range takes several times as long, so none of those is drawn.
    """
    changed = [folder for folder in changed_entries() if folder in folders][:MOST_CHANGED]
    quick = {*changed, *random.Random(0).sample([one for one in folders if "ranges" not in label_of(one)], count)}
    return [
        pytest.param(folder, id=f"{folder.parts[-3]}-{folder.name}", marks=[] if folder in quick else pytest.mark.slow)
        for folder in folders
    ]


def all_entries(target):
    return [folder for problem in shipped_problems() for folder in entries(problem, target)]


def block_entries(target):
    return sorted(path.parent for path in paths.shipped("workloads").glob(f"*/*/{target}/*/entry.toml"))


async def failures(problem, target, sizes, named, backward=False):
    """Judges each candidate that fits the device, and returns the reasons of those that are not correct."""
    pool = open_pool(JudgeSpec(load_problem(problem, [sizes]).problem, target, backward=backward))
    try:
        device = (await pool.start()).device
        fitting = {name: candidate for name, candidate in named.items() if not misfit(candidate.kernel, device)}
        assert fitting
        builds = await asyncio.gather(*map(Builder(device).build, fitting.values()))
        verdicts = [build.failure or await pool.judge(build) for build in builds]
    finally:
        await pool.close()
    return {name: v.reason for name, v in zip(fitting, verdicts, strict=True) if v.outcome != "correct"}


@pytest.mark.parametrize("problem", shipped_problems())
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_entries_form_a_labelled_tree(problem, target):
    labels = {path.name: label_of(path) for path in entries(problem, target)}
    assert set(labels) == {path.name for path in (PROBLEMS / problem / target).glob("*") if path.is_dir()}
    for name, label in labels.items():
        assert label["title"] and label["author"]
        assert label.get("category", "") in ("", *CATEGORIES)
        line = [name]
        while parent := labels[line[-1]].get("parent"):
            assert parent in labels and parent not in line
            line.append(parent)


@pytest.mark.parametrize("problem", shipped_problems())
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_each_entry_is_offered_to_the_problem_as_it_ships(problem, target):
    """Under the flags that its label names. Other ranges than the file's would hide it."""
    loaded = load_problem(problem).problem
    ranges = task_of(loaded, SearchConfig(target)).ranges
    bank = read_bank(loaded, target)
    assert sorted(bank.entries) == [folder.name for folder in entries(problem, target)]
    assert all(task.ranges == ranges for task, _ in bank.by_task())


@pytest.mark.parametrize("folder", sampled(all_entries("cpu"), 3))
async def test_a_cpu_entry_is_correct_with_and_without_avx(folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # so that a race can show
    problem, candidate = folder.parts[-3], load_candidate(folder, "cpu")
    named = {"as it is": candidate}
    if "__AVX" in candidate.kernel:
        named["without AVX"] = replace(candidate, kernel=WITHOUT_AVX + candidate.kernel)
    backward = label_of(folder).get("backward", False)
    assert await failures(problem, "cpu", AWKWARD_SIZES[problem], named, backward) == {}


@pytest.mark.skipif(not can_build("cuda"), reason="needs nvcc")
@pytest.mark.parametrize("folder", sampled(all_entries("cuda"), 3) + sampled(block_entries("cuda"), 0))
async def test_a_cuda_entry_compiles_for_its_architecture(folder):
    """A kernel that names none is built for sm_80, the oldest that the bank serves."""
    candidate = load_candidate(folder, "cuda")
    arch = (parse_directives(candidate.kernel).arch or "sm_80").rstrip("af")
    build = await Builder(Device("cuda", arch, arch)).build(candidate)
    assert build.failure is None and (build.kernels or candidate.in_triton)  # which is compiled as it runs


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", ["rows=5,cols=4099", "rows=3,cols=70001", "rows=3,cols=150000"])
async def test_the_general_cuda_softmax_line_handles_any_shape(sizes):
    general = ("port", "warp_rows", "fast_exp", "online", "vector_loads", "on_chip", "cluster")
    named = {name: candidate for name, candidate in candidates("softmax", "cuda").items() if name in general}
    assert await failures("softmax", "cuda", sizes, named) == {}
