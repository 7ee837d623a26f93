"""The screen on the real engine, with a loopback endpoint for the model."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading

import pytest

from kerneltui import paths
from kerneltui.control.engine_process import run_engine
from kerneltui.export.formats import FORMATS
from kerneltui.records import events as ev
from kerneltui.search.options import EngineOptions
from kerneltui.store.file import SessionFile
from tests.endpoint import Endpoint
from tests.search.kit import Doubles
from tests.tui.cockpit import cockpit, eventually

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x + 1


def get_inputs():
    return [torch.randn(65536)]


def get_init_inputs():
    return []
"""
USE = "import torch, {package}; x = torch.randn(65536); assert torch.allclose({package}.ModelNew()(x), 2 * x + 1)"
REPLY = """\
```cpp
extern "C" void scale(const float* x, float* y, int n) {{
  for (int i = 0; i < n; ++i) y[i] = 2 * x[i] + 1;
}}
```
```python
import kernel
import torch


class ModelNew(torch.nn.Module):
    attempt = {attempt}

    def forward(self, x):
        y = torch.empty_like(x)
        kernel.scale(x, y, x.numel())
        return y
```
"""


async def stop_engines():
    for path in paths.home().glob("*.ktui"):
        async with await SessionFile.open(path) as file:
            await file.append(ev.StopRequested())
            await eventually(lambda file=file: not file.engine_alive())


async def export(ui, kind, out):
    await ui.press("o", *["right"] * list(FORMATS).index(kind))
    await ui.sees(FORMATS[kind].summary)
    await ui.fill(out=str(out))
    await ui.press("ctrl+s")
    await ui.told(f"Wrote {out}")
    await ui.loses("Overwrite")


@pytest.fixture(params=["doubles", pytest.param("real", marks=pytest.mark.slow)])
def real(request, monkeypatch):
    """With doubles for the compiler and the judge, the engines are tasks of this process."""
    engines = []

    async def start_engine(path, options=None, until_measured=False):
        started = asyncio.Event()

        def listener(session, recorded):
            if session.baseline or not until_measured:
                started.set()

        engines.append(asyncio.create_task(run_engine(path, EngineOptions(), Doubles(), [listener])))
        await asyncio.wait_for(started.wait(), 60)

    if request.param == "doubles":
        monkeypatch.setattr("kerneltui.control.detach.start_engine", start_engine)
        monkeypatch.setattr("kerneltui.control.engine_process.POLL_SECONDS", 0.02)
    return request.param == "real"


async def test_a_search_is_started_from_home_steered_extended_exported_and_forked(tmp_path, monkeypatch, real):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    (problem := tmp_path / "scale.py").write_text(PROBLEM)
    attempts, may_answer = itertools.count(), threading.Event()

    def respond(task, _prompt):
        may_answer.wait(280)
        idea = {"title": ("One plain loop", "Stream the stores")[next(attempts) > 0], "category": "memory"}
        return json.dumps({"ideas": [idea]}) if task == "ideas" else REPLY.format(attempt=next(attempts))

    with Endpoint(respond) as endpoint:
        try:
            async with cockpit(None) as ui:
                await ui.press("n")
                await ui.fill(problem=str(problem), base_url=endpoint.url, models="test-model", target="cpu")
                await ui.fill(rounds="2", ideas="1", branches="1")
                await ui.press("ctrl+s")
                await ui.until(lambda: ui.app.feed, seconds=200)

                async def watched():
                    return await ui.app.feed.file.last_key() is not None

                await ui.until(watched)  # a round that ends before that has no gate
                may_answer.set()
                await ui.until(lambda: "any key holds it" in ui.text(), seconds=200)
                await ui.press("b")
                await ui.sees("Round 1 is held", "★ b1 test-model", "✓ correct", "2 * x[i] + 1", "load")
                await ui.press("p", "i", *"use [x]", "ctrl+s")
                await ui.sees("next, on b1")
                await ui.press("space")
                await ui.until(lambda: "+ add a round" in ui.text() and not ui.app.feed.file.engine_alive(), 200)
                assert (ui.session.state, ui.session.finished_rounds) == ("done", 2)
                may_answer.clear()  # or the third round may end the search before it gets a fourth
                await ui.press("plus")
                await ui.told("now has 3 rounds")
                await ui.until(lambda: ui.session.gate or len(ui.session.rounds) == 3, seconds=200)
                await ui.press("plus", *(["space"] if ui.session.gate else []))
                await ui.told("now has 4 rounds")
                may_answer.set()
                await ui.until(lambda: ui.session.finished_rounds == 3, seconds=200)
                assert all(ui.session.branches[branch].speedup for branch in ui.session.rounds[2].branches)
                await ui.press("S", "enter")
                await ui.sees("■ stopped", "space continue", "✎ use [x]")
                assert ui.session.rounds[1].seeds == ("b1",)
                assert any("use [x]" in prompt for prompt in endpoint.prompts("write"))

                source = ui.session.branches["b1"].source
                await ui.select("b1")
                for kind, name in {"module": "out", "kernelbench": "entry.py", "report": "page.html"}.items():
                    await export(ui, kind, tmp_path / name)
                assert "2 * x[i] + 1" in (tmp_path / "entry.py").read_text()
                assert "One plain loop" in (tmp_path / "page.html").read_text()
                package = min((tmp_path / "out").glob("**/__init__.py"), key=lambda path: len(path.parts))
                use = USE.format(package=package.parent.name)
                if real:
                    subprocess.run([sys.executable, "-c", use], cwd=package.parent.parent, check=True)

                await ui.press("f")
                await ui.fill(name="again", base_url=endpoint.url, models="test-model")
                await ui.press("ctrl+s")
                await ui.until(lambda: ui.app.feed.file.name == "again" and ui.session.seed, seconds=200)
                await ui.until(lambda: ui.session.branches[ui.session.seed].source == source)
        finally:
            may_answer.set()
            await stop_engines()
