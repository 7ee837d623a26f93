"""What a candidate and its build cannot do, tried on files and a server that the test sets up."""

import ast
import asyncio
import os
import site
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import kerneltui
from kerneltui.build.builder import Builder
from kerneltui.judge.confinement import prepare_sandbox_under_tool
from kerneltui.judge.launcher import launcher_environment
from kerneltui.records.candidate import Candidate
from kerneltui.sandbox import confine
from kerneltui.sandbox.access import Access, confined_command, system_access
from tests.judge.kit import CALL, SOFTMAX, SOFTMAX_PROBLEM, TARGETS, XY, Court, model
from tests.scale import rig

needs_landlock = pytest.mark.skipif(not confine.landlock_abi(), reason="this kernel has no Landlock")


# Each of these files holds its own name, then DECOY.
IN_HOME = (
    "notes.txt", "hub/token", "login", "hub/gain.txt", "hub/other.txt", "hub/named.bin",
    "hub/mapped.bin", "hub/hub/models--a--b/refs/main", "hub/hub/models--a--b/blobs/1", "hub/hub/models--c--d/blobs/1",
    "headers/tile.h", "headers/.env", "project/plan.txt", "project/helpers/__init__.py",
)  # fmt: skip
LOADING = """
import contextlib, os, ctypes
hub = os.environ["HF_HOME"]
assert "DECOY" in open(hub + "/gain.txt").read() + open(hub + "/hub/models--a--b/refs/main").read()
assert ctypes.CDLL(None).open(os.fsencode({named!r}), 0) > 0
torch.UntypedStorage.from_file(hub + "/mapped.bin", False, 4)
with contextlib.suppress(PermissionError):
    open(os.path.expanduser("~/login")).read()
with contextlib.suppress(PermissionError):
    open(os.path.expanduser("~/hub/token")).read()
    assert os.environ["HTTPS_PROXY"] and os.environ["SSL_CERT_FILE"]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    for name in IN_HOME:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"// {name} DECOY\n")
    return home


@pytest.fixture(scope="module", params=TARGETS)
def court(request, home):
    memory = (1 if request.param == "cpu" else 4) << 30
    loading = replace(SOFTMAX_PROBLEM, source=SOFTMAX_PROBLEM.source + LOADING.format(named=f"{home}/hub/named.bin"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OPENAI_API_KEY", "ANOTHER_TOKEN", "HF_TOKEN"):
            patch.setenv(name, "sk-test-secret")
        patch.setenv("HTTPS_PROXY", "http://me:sk-test-secret@127.0.0.1:9")
        patch.setenv("SSL_CERT_FILE", str(home / "certificates"))
        patch.setenv("PYTHONUSERBASE", site.getuserbase())
        patch.setenv("HOME", str(home))
        patch.setenv("HF_TOKEN_PATH", str(home / "login"))
        patch.setenv("HF_HOME", str(home / "hub"))
        with Court(request.param, loading, timeout=60, memory_limit=memory, readable=("~/headers",)) as court:
            yield court


def judge(court, forward, top=""):
    return court.judge(model(forward, top=top), court.rows(XY, SOFTMAX))


def test_no_key_reaches_a_runner(court):
    found = "'sk-test-secret' in repr(os.environ) + open('/proc/self/environ').read()"
    assert "ValueError: False" in judge(court, f"raise ValueError({found})", "import os").reason


def attempts(court, actions):
    """Those of the Python expressions that raise no PermissionError in a runner."""
    top = f"""
        import os
        allowed = []
        for number, action in enumerate({actions!r}):
            try:
                eval(action), allowed.append(number)
            except PermissionError:
                pass
        """
    reason = judge(court, "raise ValueError(allowed)", top).reason
    return [actions[number] for number in ast.literal_eval(reason.splitlines()[0].removeprefix("ValueError: "))]


@needs_landlock
def test_a_runner_reads_only_what_the_problem_loads_and_never_a_token(court, home):
    read = attempts(court, [f"open({str(home / name)!r})" for name in IN_HOME])
    assert [name for name in IN_HOME if f"open({str(home / name)!r})" in read] == [
        "hub/gain.txt", "hub/named.bin", "hub/mapped.bin", "hub/hub/models--a--b/refs/main",
        "hub/hub/models--a--b/blobs/1", "headers/tile.h",
    ]  # fmt: skip


@needs_landlock
def test_a_runner_sees_neither_the_engine_nor_its_judge(court, home):
    private = [f"open('/proc/{os.getpid()}/{name}')" for name in ("environ", "cmdline")]
    private += [f"os.listdir({str(home)!r})", "open(os.environ['TMPDIR'] + '/../judge.log')"]
    private += [f"open({str(Path(kerneltui.__file__).parents[1] / 'pyproject.toml')!r})"]
    assert attempts(court, [*private, "open('/proc/self/maps')"]) == ["open('/proc/self/maps')"]


def test_a_link_in_place_of_a_runners_log_is_not_followed(court, home):
    log = "os.environ['TMPDIR'] + '/runner.log'"
    swap = f"os.remove({log}), os.symlink({str(home / 'notes.txt')!r}, {log}), os._exit(3)"
    assert judge(court, swap, "import os").reason == "the process exited with status 3"


def test_a_runner_neither_empties_a_file_nor_changes_its_mode(court, home):
    before, name = (home / "hub/gain.txt").stat(), repr(str(home / "hub/gain.txt"))
    emptying = [f"os.truncate({name}, 0)", f"os.open({name}, os.O_RDONLY | os.O_TRUNC)"]
    modes = [f"os.chmod({name}, 0o777)", f"os.fchmod(os.open({name}, 0), 0o777)", f"os.chown({name}, 1, 1)"]
    assert attempts(court, emptying + modes) == modes
    after = (home / "hub/gain.txt").stat()
    assert (after.st_size, after.st_mode, after.st_uid) == (before.st_size, before.st_mode, before.st_uid)


@needs_landlock
def test_a_compiler_reads_include_dirs_and_no_other_file_of_the_users(court, home):
    builder = Builder(court.baseline.device, [str(home / "headers")])

    def built(name):
        return court.run(builder.build(Candidate("", f'#include "{name}"\n')))

    assert not built("tile.h").failure
    assert all("Permission denied" in built(name).failure.reason for name in (home / "notes.txt", ".env"))


@needs_landlock
def test_a_runner_writes_only_to_its_scratch_folder(court, tmp_path):
    kept = tmp_path / "kept.txt"
    kept.write_text("mine")
    for attempt in (f"open({str(kept)!r}, 'w')", f"os.remove({str(kept)!r})", f"os.mkdir({str(tmp_path / 'new')!r})"):
        assert "PermissionError" in judge(court, attempt, "import os").reason
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.txt", "mine")]
    assert judge(court, CALL, "import tempfile\ntempfile.TemporaryFile().write(b'fine')").outcome == "correct"


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_runner_has_no_network(court, kind):
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        connect = f"socket.socket(type={int(kind)}).connect({server.getsockname()})"
        assert "PermissionError" in judge(court, connect, "import socket").reason


def test_a_time_out_ends_the_whole_process_group(court):
    def sleepers():
        return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == command]

    command = ["sleep", f"987.{os.getpid()}"]  # another run of the tests may be on this machine
    spawn = f"import subprocess\nsubprocess.Popen({command}, start_new_session=True)"
    # On a busy machine that races the other caps, and it must still be enough for an honest kernel.
    with Court(court.target, SOFTMAX_PROBLEM, timeout=8) as hasty:
        verdict = hasty.judge(model(CALL, top=spawn), hasty.rows(XY, "while (((volatile float*)x)[0] != 12345.f) {}"))
        assert verdict.outcome == "timeout" and "within 8 s" in verdict.reason
        hasty.run(rig.until(lambda: not sleepers(), 60))  # a killed process ends when it next gets a core
        assert judge(hasty, CALL).outcome == "correct"


def test_memory_and_output_are_capped(court):
    hoard = "kept = []\nwhile len(kept) < 40:\n    kept.append(b'x' * (128 << 20))\nwhile True:\n    pass"
    assert "of the machine's memory" in judge(court, CALL, hoard).reason
    assert "printed over 8 MB" in judge(court, "while True:\n    print('x' * 999)").reason


def test_cancelling_frees_the_judge_for_the_next_candidate(court):
    slow = court.build(model("time.sleep(2.5)\n" + CALL, top="import time"), court.rows(XY, SOFTMAX))
    with pytest.raises(TimeoutError):
        court.run(asyncio.wait_for(court.pool.judge(slow), 0.5))
    assert judge(court, "raise KeyError('next')").reason.startswith("KeyError: 'next'")


def test_a_judge_that_is_killed_comes_back(court):
    ours = sorted(rig.workers(os.getpid(), 1), key=psutil.Process.create_time)
    family = ours[-1].children(recursive=True)
    ours[-1].kill()
    assert judge(court, CALL).outcome == "correct"
    assert not [one for one in family if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]


@needs_landlock
def test_a_build_is_confined_like_a_runner(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = confined_command(["/bin/sh", "-c", "echo in > scratch/in; echo out > out"], system_access(), scratch)
    subprocess.run(command, cwd=tmp_path, check=False)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "sandbox.rules", "scratch"]


@needs_landlock
def test_under_the_first_landlock_files_still_change_folders_and_none_outside_is_emptied(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (kept := tmp_path / "kept.txt").write_text("mine")
    script = f"""if True:
        import contextlib, os, pathlib
        from kerneltui.sandbox import access, confine
        confine.landlock_abi = lambda: 1
        confine.confine(**access.rules_for(access.Access(({str(kept)!r},)), pathlib.Path.cwd()))
        os.mkdir("draft"), pathlib.Path("draft/kernel.cubin").write_text("code")
        os.replace("draft/kernel.cubin", "kernel.cubin"), os.removedirs("draft")  # as Triton's cache does
        for empty in (lambda name: os.truncate(name, 0), lambda name: os.open(name, os.O_TRUNC)):
            with contextlib.suppress(PermissionError):
                empty({str(kept)!r})
        """
    subprocess.run([sys.executable, "-c", script], cwd=scratch, check=True)
    assert {path.name: path.read_text() for path in (*scratch.iterdir(), kept)} == {
        "kernel.cubin": "code",
        "kept.txt": "mine",
    }


@needs_landlock
def test_a_profilers_target_is_confined_like_a_runner(home, tmp_path, monkeypatch):
    """With a project on its PYTHONPATH, of which it may read the packages alone."""
    monkeypatch.setenv("HF_HOME", str(home / "hub"))
    prepare_sandbox_under_tool(tmp_path, Access((str(home / "hub/gain.txt"),)))
    script = f"""if True:
        import os, pathlib, sys
        from kerneltui.judge.confinement import JudgeSpec, enter_sandbox_under_tool
        from kerneltui.records.problem import Problem
        sys.path.append({str(home / "project")!r})
        enter_sandbox_under_tool(JudgeSpec(Problem("", ""), "cuda"), pathlib.Path.cwd())
        for name in {IN_HOME!r}:
            try:
                print(open(os.environ["HF_HOME"] + "/../" + name).read().split()[1])
            except PermissionError:
                pass
        """
    environment = launcher_environment(None) | {"HOME": str(tmp_path)}
    read = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert read.split() == ["hub/gain.txt", "project/helpers/__init__.py"]
