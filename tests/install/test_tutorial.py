"""Follows docs/tutorial.md, with the small shipped workload in place of the Hugging Face model."""

import ast
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from kerneltui import paths
from kerneltui.cli import cli
from kerneltui.workload.source import load_workload
from tests.install.test_package import OFFLINE, PIP

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
WORKLOAD, USE = re.findall(r"^```python\n(.*?)^```", TUTORIAL, re.M | re.S)
COMMANDS = [shlex.split(line) for line in "".join(re.findall(r"^```sh\n(.*?)^```", TUTORIAL, re.M | re.S)).splitlines()]


def test_its_workload_and_its_commands_are_well_formed(tmp_path):
    (tmp_path / "work.py").write_text(WORKLOAD)
    assert load_workload(str(tmp_path / "work.py")).name == "work"
    commands = [words[1:] for words in COMMANDS if words[0] == "kerneltui"]
    assert [verb for verb, *_ in commands] == ["profile", "optimize", "show", "export"]
    for verb, *words in commands:
        cli.get_command(None, verb).make_context(verb, words)


@pytest.mark.slow
def test_it_ends_with_a_patched_model(tmp_path, call, monkeypatch):
    shutil.copy(paths.shipped("workloads") / "tiny_mlp.py", tmp_path / "work.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELTUI_TARGET", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    programs = {"kerneltui": (sys.executable, "-m", "kerneltui"), "pip": PIP}
    said = ""
    for program, *words in COMMANDS:
        more = (*OFFLINE, "--target", "site") if program == "pip" else ()
        said += call(*programs[program], *("none" if word == "MODEL" else word for word in words), *more)
    assert "most gain" in said and "× the workload as it is" in said
    assert "blocks not searched: kerneltui show fast" in said
    stats = call(sys.executable, "-c", USE, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert ast.literal_eval(stats) == {"kernel": 24, "fallback": {}}
