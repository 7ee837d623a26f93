import re

import msgspec
import pytest

from kerneltui import paths
from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.verdict import Verdict
from kerneltui.settings.file import Settings
from kerneltui.store.lock import engine_lock
from kerneltui.tui.app import KernelApp
from tests.tui import synthetic
from tests.tui.cockpit import cockpit


async def test_a_branch_shows_each_stage_and_its_reply_as_it_is_written(live):
    async with cockpit(live.file.path) as ui:
        idea = live.idea("b1")
        added, asked, answered, written, built, judged = live.branch(idea, synthetic.correct(1.9))
        await live.file.append(idea, added, asked)
        await ui.until(lambda: added.id in ui.session.branches)
        await ui.select(added.id)
        await live.file.set_stream(asked.request, "\n".join(f"thought {n}" for n in range(99)))
        await ui.sees("writing…", "thought 98", "being written")
        await live.file.append(answered, written)
        await ui.sees("building…", "__global__")
        await live.file.append(built)
        await ui.sees("judging…")
        await live.file.append(judged)
        await ui.sees(f"★ {added.id}", "best 142%", "64 regs · no spills · 50% occupancy", "142.1%–142.9%")


async def test_updates_never_move_the_cursor(live):
    await live.round(8, 3)
    async with cockpit(live.file.path, (80, 24)) as ui:
        tree = ui.board.search
        await ui.select(node := tree.keys[20])
        row = tree.cursor - tree.top
        first = live.idea("b1")
        await live.file.append(first, *live.branch(first, synthetic.correct(1.99)))
        await live.round(8, 3)
        await ui.sees(f"{live.branches} branches")
        assert (tree.node_id, tree.cursor - tree.top) == (node, row)
        await ui.press("b")
        await ui.until(lambda: ui.board.source.node_id == ui.session.best)


async def test_filters_folds_and_the_way_to_the_best(past):
    async with cockpit(past) as ui:
        tree, session = ui.board.search, ui.session
        await ui.press("v", "v")
        failed = {b.id for b in session.branches.values() if not b.speedup}
        assert failed
        assert {key for key in tree.keys if key in session.branches and not session.branches[key].ideas} == failed
        await ui.press("escape", "slash", *"nan", "enter")
        await ui.sees("✗ wrong", "at [0, 4096]", "expected 1.5e-05", "got nan", "/nan")
        await ui.press("b")
        assert (tree.node_id, tree.filtered) == (session.best, False)
        await ui.press("h", "h")
        assert session.best not in tree.keys
        await ui.press("b")
        assert tree.node_id == session.best


async def test_tabs_diffs_and_search(past):
    async with cockpit(past) as ui:
        best = ui.session.branches[ui.session.best]
        for words in (
            "class ModelNew",
            f"against {best.parent}",
            "Make softmax faster.",
            "Here it is.",
            "nothing to say",
        ):
            await ui.press("right_square_bracket")
            await ui.sees(words)
        await ui.select("b3")
        await ui.press("m", "b", "d")
        await ui.sees("against b3", "-    variant 3. */")
        await ui.click_on("kernel.cu  ")
        await ui.until(lambda: ui.board.source.tab == "kernel")  # the diff has that line too
        await ui.sees("#include")
        await ui.press("2", "slash", *"softmax_4", "enter")
        await ui.sees("void softmax_4(", "1 of 1")
        await ui.press("slash", *"top =", "enter")
        await ui.sees("7 of 10")
        await ui.press("n", "N", "N")
        await ui.sees("6 of 10")


async def test_a_compiler_error_opens_at_its_line(live):
    idea = live.idea("b1")
    events = live.branch(idea, Verdict("build_failed", "kernel.cu(52): error: no such [thing]"))
    await live.file.append(idea, *events)
    async with cockpit(live.file.path, (200, 30)) as ui:
        await ui.select(events[0].id)
        await ui.sees(" 52▶", "◀ no such [thing]")
        await ui.press("2", "g", "right_square_bracket")
        await ui.sees("class ModelNew")
        await ui.press("c")
        await ui.sees(" 52▶")


async def test_hostile_text_stays_text_on_every_screen(live):
    evil = "A[T][K] [/] [red]\x1b[2J\x9b"
    text, idea = await live.file.put_text(evil), msgspec.structs.replace(live.idea("b1", evil), rationale=evil)
    await live.file.append(
        idea,
        ev.BranchAdded("b99", 1, idea.id, evil, "b1"),
        ev.Asked("r", "write", 1, evil, text, text, "b99"),
        ev.Answered("r", text),
        ev.BranchWritten("b99", await live.file.put_candidate(Candidate(evil, evil))),
        ev.BranchBuilt("b99", text, text),
        ev.BranchJudged("b99", Verdict("crashed", evil)),
        ev.Hinted(evil),
        ev.StateChanged("waiting", evil),
    )
    async with cockpit(live.file.path, (200, 60)) as ui:
        await ui.select("b99")
        for keys in (*[["right_square_bracket"]] * 7, ["L"], ["escape", "A"], ["escape", "k"]):
            await ui.press(*keys)
            await ui.sees("A[T][K] [/] [red]␛[2J�")
            assert not re.search("[\x1b\x9b]", ui.text())
        await live.file.append(ev.Noted(evil, "warning"))
        await ui.told("A[T][K] [/] [red]␛[2J�")
        assert not any(note.markup for note in ui.app._notifications)


async def test_bank_mode_says_what_is_going_on():
    baseline = msgspec.structs.replace(synthetic.BASELINE, sizes={"rows": "256"})
    path = paths.home() / "bank.ktui"
    search = await synthetic.Search.create(path, reason="no NVIDIA GPU", baseline=baseline, target="cpu", models=())
    await search.file.close()
    with engine_lock(path):
        async with cockpit(path, (80, 24)) as ui:
            await ui.sees("No model:", "come from the bank", "no NVIDIA GPU", "Smaller sizes: rows=256")
            await ui.press("i", *"tile", "ctrl+s")
            await ui.sees("✎ tile", "waits for a model")
    async with cockpit(path) as ui:
        await ui.sees("■ stopped", "the engine ended unexpectedly")


async def test_the_header_shows_budgets_and_the_gain_over_the_users_kernel(live):
    idea = live.idea(None)
    added, *rest = live.branch(idea, synthetic.correct(0.5))
    fast = live.branch(idea, synthetic.correct(2.0))
    budget = ev.Configured({"max_usd": 5, "max_tokens": 2_000_000})
    await live.file.append(idea, msgspec.structs.replace(added, kind="seed"), *rest, *fast, budget)
    async with cockpit(live.file.path, (80, 24)) as ui:
        await ui.sees("round 1 (2 of 5)", "+300% over yours", "119k/2.0M tok $0.56/$5")


async def test_mouse_zoom_palette_and_themes(past):
    async with cockpit(past) as ui:
        await ui.click_on("b12 ")
        await ui.until(lambda: ui.board.source.node_id == "b12")
        await ui.click_on("fresh inputs")
        await ui.press("z")
        await ui.loses("Best by round")
        await ui.press("tab")
        await ui.sees("4 Ideas")
        await ui.press("escape", "colon", *"ledger")
        await ui.sees("Ledger by model")
        await ui.press("enter")
        await ui.sees("By category")
        await ui.press("escape")
        for theme in ui.app.available_themes:
            ui.app.theme = theme
            await ui.sees("Correctness")
        ui.app.theme = "textual-light"
        await ui.until(lambda: next(iter(ui.strips()[5])).style.bgcolor.triplet.red > 200)


async def test_keys_can_be_remapped(live):
    async with cockpit(live.file.path, keys={"prune": "D", "down": "ctrl+n"}, theme="nord") as ui:
        await ui.sees("D prune")
        await ui.press("g", "x", "j", "ctrl+n", "D")
        await ui.until(lambda: ui.session.cuts)
        assert ui.session.cuts == {ui.board.search.keys[1]}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"keys": {"prnue": "D"}}, "Did you mean 'prune'"),
        ({"keys": {"prune": "p"}}, "promote"),
        ({"keys": {"prune": ""}}, "no key"),
        ({"theme": "pink"}, "nord"),
    ],
)
def test_bad_settings_name_the_cause(settings, words):
    with pytest.raises(InputError, match=words):
        KernelApp(None, Settings(**settings))
