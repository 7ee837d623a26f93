"""kerneltui as it is installed away from its checkout."""

import json
import os
import shutil
import site
import sys
import sysconfig
import venv
import zipfile

import pytest

from kerneltui import __version__, paths
from kerneltui.problem.source import shipped_problems

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
KERNELTUI = f"{sysconfig.get_path('scripts')}/kerneltui"


def test_a_wheel_holds_the_shipped_problems_and_sessions_and_every_template(tmp_path, call):
    root = paths.shipped("problems").parent
    call(*PIP, "wheel", *OFFLINE, "-w", tmp_path / "wheel", root)
    with zipfile.ZipFile(next((tmp_path / "wheel").iterdir())) as wheel:
        held = set(wheel.namelist())
    patterns = ("problems/*/problem.py", "sessions/*.ktui", "sessions/*.suite", "workloads/**/*.py")
    shipped = [path for pattern in patterns for path in root.glob(pattern)]
    data = [path for path in root.glob("kerneltui/**/*") if path.is_file() and "__pycache__" not in path.parts]
    assert shipped and {f"kerneltui/shipped/{path.relative_to(root)}" for path in shipped} <= held
    assert {str(path.relative_to(root)) for path in data} <= held


@pytest.mark.slow
def test_a_wheel_and_a_git_install_work_from_any_folder(checkout, tmp_path, call, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call("git", "init", "-q", cwd=checkout)
    call("git", "add", ".", cwd=checkout)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "All", cwd=checkout)
    call(*PIP, "wheel", *OFFLINE, "-w", tmp_path / "from-folder", checkout)
    call(*PIP, "wheel", *OFFLINE, "-w", tmp_path / "from-git", f"git+{checkout.as_uri()}")
    (wheel,), (from_git,) = (tmp_path / "from-folder").iterdir(), (tmp_path / "from-git").iterdir()
    with zipfile.ZipFile(wheel) as one, zipfile.ZipFile(from_git) as other:
        assert {file.filename: file.CRC for file in one.filelist} == {f.filename: f.CRC for f in other.filelist}
        assert f"kerneltui-{__version__}.dist-info/licenses/LICENSE" in one.namelist()

    # They are the same, file for file, so one install stands for both.
    # The dependencies come from this environment. Plain paths leave its editable kerneltui out of sight.
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    call(*PIP, "--python", home / "bin/python", "install", *OFFLINE, from_git)
    folders = [folder for folder in sys.path if folder.endswith("-packages") or folder in site.getsitepackages()]
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(folders))
    checkout.rename(tmp_path / "gone")
    (away := tmp_path / "elsewhere").mkdir()

    def kerneltui(*arguments):
        return call(home / "bin/kerneltui", *arguments, cwd=away)

    assert str(home) in call(home / "bin/python", "-c", "import kerneltui; print(kerneltui.__file__)", cwd=away)
    assert all(name in kerneltui("problems") for name in shipped_problems())
    shipped = {path.stem for path in paths.shipped("sessions").glob(f"*{paths.SESSION_SUFFIX}")}
    suites = {path.stem for path in paths.shipped("sessions").glob(f"*{paths.SUITE_SUFFIX}")}
    assert {session["name"] for session in json.loads(kerneltui("list", "--json"))} == shipped | suites
    assert all(set(json.loads(kerneltui("show", name, "--json"))["sessions"]) <= shipped for name in suites)
    assert all(json.loads(kerneltui("show", name, "--json"))["branches"] for name in shipped)
    kerneltui("new", "mine.py")
    kerneltui("run", "softmax", "--name", "first", "--headless", "--target", "cpu", "--rounds", "1", "--set", "rows=8")
    session = json.loads(kerneltui("show", "first", "--json"))
    assert session["state"] == "done" and session["best"]
    kerneltui("export", "first", "--as", "report", "--out", "first.html")
    assert "gated_block" in kerneltui("profile", "tiny_mlp", "--target", "cpu")
    kerneltui("optimize", "tiny_mlp", "--name", "m", "--target", "cpu", "--tune", "0")
    kerneltui("export", "m", "--as", "patch", "--out", ".", "--package", "fast")
    [workload] = home.glob("lib/*/site-packages/kerneltui/shipped/workloads/tiny_mlp.py")
    shutil.copy(workload, away)
    use = "import fast, tiny_mlp; tiny_mlp.run(fast.apply(tiny_mlp.get_model()))"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert call(home / "bin/python", "-c", f"{use}; print(fast.stats()['kernel'])", cwd=away) == "24\n"


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["list"], ["run", "--help"]])
def test_quick_commands_import_nothing_heavy(arguments, call):
    script = (
        "import sys; from kerneltui.cli import cli; cli(sys.argv[1:], standalone_mode=False);"
        "print('heavy:', sorted({'torch', 'textual', 'openai', 'numpy'} & set(sys.modules)))"
    )
    assert call(sys.executable, "-c", script, *arguments).endswith("heavy: []\n")


def test_the_version_is_the_packages(call):
    project = (paths.shipped("problems").parent / "pyproject.toml").read_text()
    assert f'version = "{__version__}"' in project
    assert call(KERNELTUI, "--version").split()[-1] == __version__


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("do", ["doctor"]), ("run so", ["softmax"]), ("new k --for lay", ["layernorm"]), ("run --target cp", ["cpu"])],
)
def test_bash_completes(typed, offered, call):
    script = f"""
        eval "$(_KERNELTUI_COMPLETE=bash_source kerneltui)"
        COMP_WORDS=(kerneltui {typed}) COMP_CWORD={len(typed.split())}
        _kerneltui_completion kerneltui
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    assert call("bash", "-c", script, env=os.environ | {"PATH": path}).split() == offered
