"""The exported package as files: its check, its builds, its name and its installation."""

import ast
import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from kerneltui.build.builder import can_build
from kerneltui.build.headers import library
from kerneltui.export.formats import export
from kerneltui.export.module import package_name
from kerneltui.export.package import runtime_files
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.runtime.library import build, find_library, library_name
from tests.export.kit import KERNELS, MODEL, PROBLEM, import_package, served, write_package

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]
AFFINE = Candidate(MODEL, KERNELS["cpu"], {"SHIFT": "1"})


def agrees(model, shape=(4, 64)):
    x = torch.randn(shape)
    torch.testing.assert_close(model(x), x * model.scale * 2 + model.bias + model.shift)
    return True


def checked(package, monkeypatch, *arguments):
    """The exit status of its check."""
    check = importlib.import_module(f"{package.__name__}.runtime.drop_in.check")
    monkeypatch.setattr(sys, "argv", ["check", "--repeats", "1", *arguments])
    monkeypatch.setattr(check, "FLUSH_BYTES", 1)
    try:
        check.main()
    except SystemExit as ended:
        return ended.code
    return 0


def test_the_runtime_is_copied_as_it_is_and_needs_only_torch():
    for name, text in runtime_files().items():
        nodes = list(ast.walk(ast.parse(text)))
        imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        assert {module.partition(".")[0] for module in imported} <= {"torch", *sys.stdlib_module_names}, name


def test_it_serves_each_verified_shape_and_constructor(exported, monkeypatch, capsys):
    package = exported(sizes={"rows": "2"}, also=({"rows": "7"}, {"cols": "32"}))
    model = package.ModelNew(width=64, shift=1.0)
    with served(package):
        assert agrees(model, (2, 64)) and agrees(model, (7, 64)) and agrees(package.ModelNew(32), (2, 32))
    with served(package, "inputs"):
        assert agrees(model)
    with served(package, "module"):
        assert agrees(package.ModelNew(64, shift=3.0), (2, 64))
    with served(package, "weights"):
        assert agrees(package.ModelNew(1), (2, 64))
    with served(package, "device"):
        assert model.to("meta")(torch.empty(2, 64, device="meta")).is_meta
    assert list(model.state_dict()) == ["scale", "bias"]
    assert checked(package, monkeypatch, "--mode", "eager", "--mode", "concurrent") == 0
    assert capsys.readouterr().out.count(": correct") == 6
    assert "| b1 | writer | fuse | 0.5 ms | 200% |" in Path(package.__file__).with_name("README.md").read_text()


@pytest.mark.parametrize(
    ("candidate", "facts"),
    [(replace(AFFINE, tune={}), {}), (AFFINE, {"keeps_weights": False})],
    ids=["the untuned value", "a verdict that misses what it keeps"],
)
def test_its_check_finds_a_wrong_kernel(exported, monkeypatch, capsys, candidate, facts):
    assert checked(exported(candidate=candidate, facts=facts), monkeypatch) == 1
    assert "WRONG" in capsys.readouterr().out


def test_its_check_is_not_misled_by_a_sum_that_cancels_by_chance(block):
    error_of = importlib.import_module(f"{block().__name__}.runtime.drop_in.compare").error_of

    def error(off):
        draws = itertools.chain([[torch.tensor([1.0, -1.0])]], itertools.repeat([torch.ones(2)]))
        return error_of(lambda x: x.sum() + off, torch.sum, lambda: next(draws))

    assert error(1e-6) < 1 < error(1e-2)


def test_with_an_outdated_verdict_it_never_loads_the_kernel(exported, monkeypatch, capsys):
    package = exported(candidate=Candidate("raise SystemExit('it ran')"), facts={"rules": 1})
    with served(package, "unjudged"), pytest.warns(package.FallbackWarning, match="kerneltui rejudge"):
        assert agrees(package.ModelNew(64))
    assert checked(package, monkeypatch, "--accept") == 1 and "NOT RUN" in capsys.readouterr().out
    assert "kerneltui rejudge" in Path(package.__file__).with_name("README.md").read_text()


@pytest.mark.parametrize("spoiled", [None, "*.so", "kernel.cpp"])
def test_it_rebuilds_only_for_a_broken_library_or_a_changed_source_and_keeps_subnormals(tmp_path, spoiled):
    place = write_package(tmp_path, candidate=replace(AFFINE, kernel="// flags: -ffast-math\n" + AFFINE.kernel))
    if path := spoiled and next(place.glob(spoiled)):
        path.write_text("junk" if spoiled == "*.so" else path.read_text() + "// changed\n")
    with served(package := import_package(place)):
        assert agrees(package.ModelNew(64))
    assert len(list((tmp_path / "extensions").rglob("*.so"))) == bool(spoiled)
    assert sys.float_info.min / len("four") > 0


def test_a_rebuild_that_fails_leaves_the_reference(tmp_path):
    ((place := write_package(tmp_path)) / "kernel.cpp").write_text("nonsense")
    package = import_package(place)
    with served(package, "build"), pytest.warns(package.FallbackWarning, match="does not build here"):
        assert agrees(package.ModelNew(64))


def test_it_finds_the_problems_data_and_can_be_imported_again(tmp_path):
    source = PROBLEM.replace("width = cols", "width = int(open('width.txt').read())")
    place = write_package(tmp_path, source, needs=("width.txt",))
    (place / "reference/width.txt").write_text("64")
    for _ in range(2):
        with served(package := import_package(place)):
            assert agrees(package.ModelNew(64))
        for name in [name for name in sys.modules if name.partition(".")[0] == place.name]:
            del sys.modules[name]


@pytest.mark.slow
@pytest.mark.skipif(not can_build("cuda"), reason="needs nvcc")
async def test_a_cuda_package_is_built_without_a_gpu_and_can_rebuild_for_another(new_search, tmp_path):
    search = await new_search("cuda")
    await search.add()
    await export("module", [search.file], tmp_path, package="fast")
    kernel, flags = tmp_path / "fast/kernel.cu", json.loads((tmp_path / "fast/manifest.json").read_text())["flags"]
    assert b"kerneltui_last_error" in kernel.with_name(library_name(kernel.read_text(), flags, "90a")).read_bytes()
    build(kernel, flags, "80", tmp_path / "other.so")
    assert b"kerneltui_last_error" in (tmp_path / "other.so").read_bytes()


async def test_exports_carry_the_headers_that_their_kernel_includes(new_search, tmp_path, monkeypatch):
    monkeypatch.setitem(library(), "kt/v0/mark.cuh", 'extern "C" void carried_mark() {}\n')
    search = await new_search()
    await search.add(
        candidate=replace(search.candidate, kernel=f"#include <kt/v0/mark.cuh>\n{search.candidate.kernel}")
    )
    await export("kernelbench", [search.file], tmp_path / "one.py")
    assert "void carried_mark" in (tmp_path / "one.py").read_text()
    await export("module", [search.file], tmp_path, package="fast")
    kernel, flags = tmp_path / "fast/kernel.cpp", json.loads((tmp_path / "fast/manifest.json").read_text())["flags"]
    assert find_library(kernel, flags, None).parent == kernel.parent
    (tmp_path / "fast/include/kt/v0/mark.cuh").write_text('extern "C" void edited_mark() {}\n')
    assert b"edited_mark" in find_library(kernel, flags, None).read_bytes()


async def test_a_session_cannot_write_outside_the_package(new_search, tmp_path):
    search = await new_search(files={"../../outside.py": ""})
    await search.add()
    with pytest.raises(InputError, match="no place in a package"):
        await export("module", [search.file], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_package_never_hides_a_module_other_than_an_export(block, monkeypatch):
    names = [package_name(None, name) for name in ("conv2d-2", "19_ReLU", "random", "class", "sympy", "__main__")]
    assert names == ["conv2d_2", "kernel_19_ReLU", "kernel_random", "kernel_class", "kernel_sympy", "kernel___main__"]
    assert package_name(None, block().__name__) == block().__name__
    with pytest.raises(InputError):
        package_name("../x", "softmax")


async def test_the_outer_folder_is_a_project_only_if_it_holds_nothing_of_the_users(new_search, tmp_path):
    search = await new_search()
    await search.add(candidate=Candidate("from problem import Model as ModelNew"))
    for name in ("one", "two"):
        await export("module", [search.file], tmp_path / "out", package=name)
    assert 'packages = ["one", "two"]' in (tmp_path / "out/pyproject.toml").read_text()
    for name in ("pyproject.toml", "train.py"):
        (mine := tmp_path / f"with {name}").mkdir()
        (mine / name).write_text("mine")
        await export("module", [search.file], mine, package="one")
        assert {path.name for path in mine.iterdir()} == {name, "one"} and (mine / name).read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("outer", [False, True])
def test_pip_installs_it_and_it_needs_neither_kerneltui_nor_a_build(tmp_path, outer):
    place, site = write_package(tmp_path), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--upgrade"]
    for _ in range(2):  # the second must not pack what the first left behind
        subprocess.run([*pip, "--target", site, place.parent if outer else place], check=True)
    assert not [path for path in (site / place.name).rglob("*") if "egg-info" in path.name or "build" in path.name]
    script = (
        "import runpy, sys; sys.modules['kerneltui'] = None; "
        f"runpy.run_module('{place.name}.check', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--repeats", "1", "--mode", "eager" if outer else "all"]
    done = subprocess.run(command, cwd=site, capture_output=True, text=True)
    assert done.returncode == 0 and "correct" in done.stdout, done.stdout + done.stderr
    assert not (tmp_path / "extensions").exists()
