"""The form that starts a search, beside the command line."""

import shlex

import pytest

from kerneltui.cli import cli
from kerneltui.cli.common.new_search import new_search
from kerneltui.control.command_line import command_line
from tests.tui.cockpit import cockpit

OF_A_TERMINAL = {"as_json", "headless", "detach", "trust", "origin"}  # the last has a form of its own
FILLED = {
    "problem": "my op.py", "blocks": "Gate, layers.0", "name": "mine", "base_url": "http://127.0.0.1:9/v2",
    "models": "small, cmd:ask 'a, b'", "rounds": "3", "ideas": "6", "branches": "1", "beam": "2", "max_usd": "$2.5",
    "max_tokens": "2M", "max_minutes": "90", "gate": "wait", "target": "cpu", "task": "frozen weights",
    "precision": "tf32", "max_error": "1e-5", "sizes": "rows=1..64, cols=8", "also": "rows=7; rows=9,cols=3",
    "seeds": "a, b c", "hints": "--use $HOME; it's fast | two", "strategy": "best-of-n", "fresh": "yes",
    "hold_ideas": "yes", "repairs": "0", "tune": "4", "timeout": "5", "plateau": "2", "near_limit": "0.9",
    "price": "3, 15", "gpus": "0,1", "ray": "auto", "notify": "echo done", "stage": "judge",
    "language": "triton",
}  # fmt: skip


def parsed(request):
    _, verb, *words = shlex.split(command_line(*request))
    return cli.get_command(None, verb).make_context(verb, words).params


async def test_it_has_every_flag_and_shows_a_command_that_asks_for_the_same():
    async with cockpit(None, (80, 24), model=("usual",), search={"backward": True}) as ui:
        await ui.press("n")
        await ui.fill(problem="softmax", models="")
        await ui.sees("$ kerneltui run softmax --model none")
        assert new_search(parsed(request := ui.app.screen.request())) == request.new
        await ui.fill(**FILLED)
        for kind in ("one problem", "a suite", "a whole model"):
            await ui.fill(verb=kind)
            flags = parsed(request := ui.app.screen.request())
            assert {name for name, value in flags.items() if value in (None, (), "")} - OF_A_TERMINAL == (
                {"ray"} if request.verb == "optimize" else set()
            )
            assert (new_search(flags), flags["gpus"]) == (request.new, request.engine.gpus)
        await ui.fill(price="cheap")
        await ui.sees("the price must be")


@pytest.mark.slow
async def test_it_starts_a_suite_from_a_workload(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    async with cockpit(None, (80, 24)) as ui:
        await ui.press("n")
        await ui.sees("attention")
        await ui.press("up", "left")
        await ui.fill(problem="tiny_mlp", target="cpu", tune="0")
        await ui.sees("Workload", "Blocks", "$ kerneltui optimize tiny_mlp --target cpu --tune 0")
        await ui.press("enter")
        await ui.until(lambda: "gated_block" in ui.text() and ui.app.suite.suite.state == "done", 300)
