"""All of Triton's way through kerneltui that needs no Triton."""

import os
import sys

import pytest

from kerneltui.build.builder import Builder
from kerneltui.build.candidate import load_candidate, save_candidate
from kerneltui.build.directives import bake, parse_directives
from kerneltui.build.languages.choice import choose_target_for
from kerneltui.judge.worker.runner.triton.cache import CompileCache
from kerneltui.llm.parsing.replies import ReplyError, parse_candidate, parse_change
from kerneltui.records.candidate import Candidate, is_triton
from kerneltui.records.errors import InputError
from kerneltui.tui.views.documents import faults
from kerneltui.tui.views.syntax import Code
from tests.judge.kit import CALL, model
from tests.judge.triton_kit import KERNEL, ONE_FILE
from tests.search.kit import CPU, H100

MODEL = model(CALL)


def fenced(*texts, label="python"):
    return "".join(f"```{label}\n{text}```\n" for text in texts)


def test_the_text_says_what_is_triton():
    assert all(map(is_triton, ["import torch, triton", "  from triton import jit", "import triton.language as tl"]))
    assert not any(map(is_triton, ["// faster than: import triton", "import triton_like", "x = 'triton'"]))


def test_tune_lines_are_python_comments():
    kernel = "# tune: BLOCK = 64, 128  # a remark\n# flags: of any kind\nimport triton\nhalf = (BLOCK\n// tune)\n"
    assert parse_directives(kernel).tune == {"BLOCK": ("64", "128")}
    assert bake(kernel, {"BLOCK": "128"}).startswith("# tune: BLOCK = 128, 64  # a remark\n")


async def test_a_repeat_is_known_by_its_code_and_its_tuned_values():
    async def code(kernel, **tune):
        return (await Builder(H100).build(Candidate(MODEL, kernel, tune))).fingerprint

    assert await code(KERNEL) == await code(f"# An idea\n\n{KERNEL}".replace("x, y", "x,  y"))
    assert (
        len({await code(KERNEL), await code(KERNEL, WARPS="2"), await code(KERNEL.replace("tl.exp", "tl.exp2"))}) == 3
    )


@pytest.mark.parametrize(
    ("device", "kernel", "reason"),
    [
        (H100, KERNEL + "def (\n", "kernel.py:15: invalid syntax"),
        (H100, KERNEL + "WARPS = 4\n", "kernel.py:15: it assigns WARPS"),
        (H100, "# tune: A B\nimport triton", "such as `# tune: BLOCK = 256, 512`"),
        (H100, "# arch: sm_100\nimport triton", "it needs sm_100"),
        (CPU, KERNEL, "Triton kernels need the cuda target"),
    ],
)
async def test_faults_that_show_in_the_text(device, kernel, reason):
    assert reason in (await Builder(device).build(Candidate(MODEL, kernel))).failure.reason


async def test_a_tune_line_in_a_single_file_is_explained():
    build = await Builder(H100).build(Candidate(KERNEL + "class ModelNew: ...\n"))
    assert "`# tune: WARPS` defines nothing in a single file" in build.failure.reason


def test_highlighting_marks_the_language_and_a_faulty_line():
    assert ("tl.load", "info") in Code(["y = tl.load(ctl.x)"], "triton").line(0)
    assert ("ctl", "info") not in Code(["y = tl.load(ctl.x)"], "triton").line(0)
    assert [mark[:2] for mark in faults("It failed\n    kernel.py:9: e = tl.tanh(x)")] == [("kernel", 9)]


def test_each_way_to_name_a_candidate(tmp_path):
    save_candidate(Candidate(MODEL, KERNEL), tmp_path, "cuda")
    assert {load_candidate(tmp_path / name, "cuda").kernel for name in ("", "kernel.py", "model.py")} == {KERNEL}
    (tmp_path / "kernel.cu").write_text("// another")
    assert load_candidate(tmp_path / "kernel.py", "cuda").in_triton
    with pytest.raises(InputError, match=r"both kernel\.cu and kernel\.py"):
        load_candidate(tmp_path, "cuda")
    (tmp_path / "kernel.py").write_text(ONE_FILE)
    assert load_candidate(tmp_path / "kernel.py", "cuda") == Candidate(ONE_FILE)
    save_candidate(Candidate(ONE_FILE), tmp_path / "entry", "cuda")
    assert load_candidate(tmp_path / "entry", "cuda") == Candidate(ONE_FILE)


def test_replies():
    excerpt = "@triton.jit\ndef rows(): ...\n"
    assert parse_candidate(fenced(KERNEL, label="triton") + fenced(MODEL, excerpt)) == Candidate(MODEL, KERNEL)
    assert parse_candidate(fenced(KERNEL, ONE_FILE)) == Candidate(ONE_FILE)
    seed, changed = Candidate(MODEL, KERNEL), KERNEL.replace("4, 2", "8")
    edit = "<<<<<<< SEARCH\n# tune: WARPS = 4, 2\n=======\n# tune: WARPS = 8\n>>>>>>> REPLACE\n"
    assert parse_change(edit, seed, "kernel.py") == parse_change(fenced(changed), seed, "kernel.py")
    assert parse_change(edit, seed, "kernel.py") == Candidate(MODEL, changed)
    with pytest.raises(ReplyError, match="cut off"):
        parse_candidate(fenced(MODEL) + f"```python\n{KERNEL[:-30]}")


def test_a_refusal_names_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr("kerneltui.build.languages.choice.cuda_lacks", lambda nvcc: "")
    with pytest.raises(InputError, match="Triton is not installed"):
        choose_target_for("triton", "auto")
    with pytest.raises(InputError, match="need the cuda target"):
        choose_target_for("triton", "cpu")
    with pytest.raises(InputError, match="need the cpu target"):
        choose_target_for("cpp", "cuda")
    assert choose_target_for("triton", "auto", elsewhere=True)[0] == "cuda"


def test_the_compile_cache_drops_what_is_damaged_or_least_used(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELTUI_CACHE", str(tmp_path))
    cache = CompileCache(max_bytes=30)
    for request in (b"a", b"b"):
        cache.put(request, request * 100)
    for file in (tmp_path / "triton").iterdir():
        os.utime(file, (1, 1))
    assert cache.get(b"a") == b"a" * 100
    cache.put(b"c", b"c" * 100)
    assert [cache.get(request)[:1] for request in (b"a", b"b", b"c")] == [b"a", b"", b"c"]
    for file in (tmp_path / "triton").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert cache.get(b"a") == b""
