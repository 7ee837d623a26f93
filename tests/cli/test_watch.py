"""`eval --watch`."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kerneltui.cli.common import saves
from tests.search.kit import KERNEL, MODEL, PROBLEM


async def test_a_save_by_renaming_is_one_save_and_a_file_that_stays_away_is_one_too(monkeypatch):
    file, steps = Path("twice.py"), []

    async def step(_seconds):
        steps.pop(0)() if steps else None

    monkeypatch.setattr(asyncio, "sleep", step)
    watched = saves.Saves({"one": [file], "other": [Path("absent")]})
    idle = [lambda: None] * (saves.QUIET_POLLS + 2)
    steps += [lambda: file.rename("backup"), *idle, file.touch, *idle, lambda: file.write_text("ha")]
    steps += [lambda: file.write_text("half and half")]
    assert (await watched.next(), steps) == (["one"], [])
    file.unlink()
    assert await watched.next() == ["one"]


@pytest.mark.slow
def test_each_save_of_the_kernel_or_the_problem_gets_a_line():
    (mine := Path("mine")).mkdir()
    (mine / "model.py").write_text(MODEL)
    (kernel := mine / "kernel.cpp").write_text(KERNEL)
    command = [sys.executable, "-m", "kerneltui", "eval", "twice.py", "mine", "--watch", "--json", "--target", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:

        def after(file, text):
            Path("draft").write_text(text)
            Path("draft").replace(file)
            return json.loads(process.stdout.readline())

        try:
            assert json.loads(process.stdout.readline())["verdict"] == "correct"
            assert after(kernel, KERNEL[:60])["verdict"] == "build_failed"
            assert "is empty" in after(kernel, "")["reason"]
            assert after(kernel, KERNEL.replace("2 *", "3 *"))["verdict"] == "wrong"
            assert "twice.py, line" in after("twice.py", PROBLEM + "(")["reason"]
            assert after("twice.py", PROBLEM.replace("* 2", "* 3"))["verdict"] == "correct"
        finally:
            process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 0 and said.count("PyTorch takes") == 2 and "Traceback" not in said
