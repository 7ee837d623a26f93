"""The command line as a user runs it. The searches that it starts have the real engine, compiler and judge."""

import itertools
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import zlib

import psutil
import pytest
from click.testing import CliRunner

from kerneltui import paths
from kerneltui.cli import cli
from kerneltui.control.create import NewSearch, create_session
from kerneltui.control.detach import start_engine
from kerneltui.search.options import EngineOptions
from tests.endpoint import Endpoint
from tests.search.kit import KERNEL, PROBLEM, Author, Doubles, Search, code, idea_of, ideas

COMMAND = [sys.executable, "-m", "kerneltui"]
SMALL = ["--target", "cpu", "--branches", "1"]


def kerneltui(*arguments, status=0):
    """In this process, so that the judges of all tests are forked from one that has torch loaded."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status and "Traceback" not in result.output, result.output
    return result.output


def show(name="twice"):
    return json.loads(kerneltui("show", name, "--json"))


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_a_hint_reaches_the_prompts_a_pruned_branch_never_seeds_and_a_promoted_one_does():
    slow = KERNEL.replace("  for", "  for (volatile int again = 0; again < 100; again = again + 1) for")
    kernels = {"idea 1": KERNEL, "idea 2": KERNEL.replace("2 * x[i]", "x[i] + x[i] + 0"), "idea 3": slow}
    author = Author()
    author.write = lambda prompt: code(idea_of(prompt), kernel=kernels.get(idea_of(prompt), KERNEL))
    with Endpoint(author) as endpoint:
        flags = ["--model", "test-model", "--base-url", endpoint.url, "--rounds", "2", "--ideas", "3", "--beam", "1"]
        with subprocess.Popen([*COMMAND, "run", "twice.py", *SMALL, *flags, "--gate", "wait", "--headless"]) as engine:
            try:
                wait_for(lambda: engine.poll() is not None or '"waiting"' in kerneltui("list", "--json"))
                best = show()["best"]
                assert best in ("b1", "b2")
                for action in (["prune", best], ["promote", "b3"], ["hint", "unroll x[i] by four"], ["continue"]):
                    kerneltui("steer", "twice", *action)
                assert engine.wait(200) == 0
            finally:
                engine.terminate()

    session = show()
    assert (session["state"], session["rounds"], session["target"]) == ("done", 2, "cpu")
    assert {branch["parent"] for branch in session["branches"] if branch["round"] == 1} == {"b1", "b2", "b3"} - {best}
    assert all(branch["verdict"] == "correct" and branch["time_ms"] > 0 for branch in session["branches"])
    assert [idea["title"] for idea in session["ideas"] if idea["origin"] == "operator"] == ["unroll x[i] by four"]
    assert "unroll x[i] by four" in endpoint.prompts("ideas")[-1]
    assert "unroll x[i] by four" in map(idea_of, endpoint.prompts("write"))
    assert session["usage"]["input_tokens"] == sum(len(request.prompt) // 4 for request in endpoint.requests)
    [listed] = [item for item in json.loads(kerneltui("list", "--json")) if not item.pop("shipped")]
    assert listed == {key: value for key, value in session.items() if key not in ("ideas", "branches")}
    assert "[pruned]" in kerneltui("show", "twice") and "again < 100" in kerneltui("show", "twice", "--branch", "b3")

    assert "added" in kerneltui("bank", "add", "twice", "--to", "problems", "--branch", "b3")
    judged = json.loads(kerneltui("bank", "judge", "twice.py", "--no-compile", "--json", "--top", 1).splitlines()[-1])
    assert (judged["problem"], judged["verdict"]) == ("twice", "correct")


def test_two_sessions_move_between_two_machines_and_keep_nothing_local(tmp_path, monkeypatch):
    replies = {"ideas": ideas("one loop"), "write": code(kernel=KERNEL.replace("2 *", "oops *")), "repair": code()}
    for task, reply in replies.items():
        (tmp_path / f"private-{task}").write_text(reply)
    model = f"relay=cmd:cat {shlex.quote(str(tmp_path))}/private-$KERNELTUI_TASK"
    said = kerneltui("run", "twice.py", *SMALL, "--rounds", 1, "--ideas", 1, "--stage", "judge")
    assert "kerneltui resume twice --stage write" in said
    files = [shutil.copy(paths.home() / "twice.ktui", tmp_path / f"{name}.ktui") for name in "ab"]

    gpu_home = paths.home()
    monkeypatch.setenv("KERNELTUI_HOME", str(tmp_path / "login"))
    assert "needs a model" in kerneltui("resume", files[0], "--stage", "write", "--trust", status=2)
    assert kerneltui("resume", *files, "--stage", "write", "--trust", "--model", model).count("1 branch to judge") == 2
    monkeypatch.setenv("KERNELTUI_HOME", str(gpu_home))
    kerneltui("resume", *files, "--stage", "judge")

    for file in files:
        session = show(str(file))
        assert [(b["model"], b["verdict"]) for b in session["branches"]] == [
            ("relay", "build_failed"),
            ("relay", "correct"),
        ]
        assert session["state"] == "done" and session["usage"]["estimated"]
        with sqlite3.connect(file) as db:
            texts = [zlib.decompress(data) for (data,) in db.execute("SELECT data FROM texts")]
        for text, secret in itertools.product([file.read_bytes(), *texts], [b"private-", b"/tmp/", b"/usr/"]):
            assert secret not in text
    assert "--model 'relay=cmd:COMMAND'" in kerneltui("resume", str(files[0]), "--rounds", "2", "--headless", status=2)


async def test_a_detached_engine_that_is_killed_reads_as_stopped_and_resumes(tmp_path):
    author, release = Author(), threading.Event()
    author.write = lambda prompt: (release.wait(200), code())[1]
    with Endpoint(author) as endpoint:
        config = {"target": "cpu", "rounds": 1, "ideas": 1, "branches": 1}
        path = await create_session(NewSearch("twice.py", models=("test-model",), base_url=endpoint.url, config=config))
        search = Search(path, Doubles())
        await search.run("judge")
        for number, reason in ((signal.SIGKILL, "the engine ended unexpectedly"), (signal.SIGTERM, "interrupted")):
            asked = len(endpoint.prompts("write"))
            await start_engine(path, EngineOptions(stage="write"))
            found = psutil.process_iter(["ppid", "cmdline"])  # which bears with the children of earlier tests that end
            [engine] = [p for p in found if p.info["ppid"] == os.getpid() and str(path) in (p.info["cmdline"] or ())]
            try:
                wait_for(lambda asked=asked: len(endpoint.prompts("write")) > asked)
            finally:
                engine.send_signal(number)
            assert (await search.until(lambda session: session.state == "stopped")).reason == reason
            engine.wait(60)
        release.set()
        await search.run()
    assert (await search.session()).best == "b1" and len(endpoint.prompts("ideas")) == 1


def test_a_problem_that_cannot_run_gets_one_message_and_leaves_no_session(tmp_path):
    (tmp_path / "twice.py").write_text(PROBLEM.replace("torch.relu", "torch.no_such_op"))
    with Endpoint(Author()) as endpoint:
        said = kerneltui("run", "twice.py", *SMALL, "--model", "test-model", "--base-url", endpoint.url, status=2)
    assert said.count("kerneltui: ") == 1 and "no_such_op" in said
    assert not endpoint.requests and not list(paths.home().glob("*.ktui"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run", "name a PROBLEM"),
        ("run softmx", "Did you mean softmax?"),
        ("run twice.py --target cpu", "needs a model"),
        ("run softmax --rounds 0", "--rounds"),
        ("run softmax --gate soon", "--gate"),
        ("run softmax --max-usd nan", "--max-usd"),
        ("run softmax --gpus a", "--gpus"),
        ("run softmax --max-error 0", "--max-error"),
        ("run softmax --detach --headless", "cannot go with --detach"),
        ("rejudge softmax", "read-only"),
        ("run softmax --name ../x", "cannot name a session"),
        ("run softmax --target cpu --seed nowhere", "does not exist"),
        ("run softmax --target cpu --model cmd:cat --max-usd 1", "--price"),
        ("show nothing", "no session named nothing"),
        ("show twice.py", "session"),
        ("steer nothing undo", "no session named nothing"),
        ("attach", "needs a terminal"),
    ],
)
def test_bad_input_is_named_and_nothing_is_created(arguments, words):
    assert words in kerneltui(*arguments.split(), status=2)
    assert not list(paths.home().glob("*.ktui"))


def test_a_bad_key_is_found_before_anything_is_spent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-the-right-key")
    with Endpoint(Author(), key="the-right-key") as endpoint:
        result = CliRunner().invoke(
            cli, ["run", "twice.py", *SMALL, "--model", "test-model", "--base-url", endpoint.url]
        )
    assert result.exit_code and "OPENAI_API_KEY" in result.output and "not-the-right-key" not in result.output
    assert not list(paths.home().glob("*.ktui"))


def test_a_foreign_file_does_not_break_list():
    paths.home().mkdir()
    (paths.home() / "junk.ktui").write_text("not a database, though long enough to look for a header in")
    assert "junk.ktui" in kerneltui("list")


def test_help_and_list_import_nothing_heavy():
    probe = (
        "import sys; from kerneltui.cli import cli\n"
        "for arguments in (['--help'], ['list']): cli(arguments, standalone_mode=False)\n"
        "assert not {'torch', 'textual', 'openai'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", probe], check=True, capture_output=True)
