"""The model screen."""

from kerneltui.policy.suite import best_speedup, kernels
from kerneltui.records import events as ev
from kerneltui.records.suite import Checked
from kerneltui.store.lock import engine_lock
from kerneltui.store.suites import read_suite
from kerneltui.tui.keys import Keymap
from kerneltui.tui.lines import measure, plain
from kerneltui.tui.views import members, suite_status
from tests.tui import suites
from tests.tui.cockpit import cockpit


async def test_from_home_to_a_block_and_back():
    path = await suites.model()
    with engine_lock(path):
        await suites.append(path, ev.StateChanged("running"))
        async with cockpit(None, (80, 24)) as ui:
            await ui.sees("Its searches", "1 session ")
            await ui.press("x")
            await ui.told("m is running")
            await ui.press("enter")
            await ui.sees("projected", "when the searches end", "▇░", "80%", "x skip")
            await ui.press("p")  # on its own, or its message would replace the next
            await ui.press("j", "enter")
            await ui.told("attention has no search to open: it overlaps layer")
            await ui.press("j", "x")
            await ui.sees("▲ layer", "✂ pooler")
            suite = await read_suite(path)
            assert (suite.favoured, suite.skipped) == ({"layer"}, {"pooler"})
            await ui.press("enter")
            await ui.sees("m.pooler", "esc back")
            await suites.append(path, Checked(suites.CHECK, kernels(suite)))
            await ui.press("escape")
            await ui.sees("measured 125% of torch.compile, 150% of eager", "left out of the patch: it made the run")
            await ui.press("q")
            assert "The suite goes on" in ui.app.return_value and "attach m\n" in ui.app.return_value


async def test_home_deletes_a_suite_with_its_sessions():
    path = await suites.model()
    async with cockpit(None) as ui:
        await ui.sees("Its searches")
        await ui.press("x")
        await ui.sees("Delete m?", "recorded tensors")
        await ui.press("y")
        await ui.sees("No sessions yet")
    assert not list(path.parent.glob("m.*"))


async def test_a_shipped_suite_is_one_row_and_can_only_be_read():
    await suites.shipped()
    async with cockpit(None) as ui:
        await ui.sees("Its searches", "1 session ", "shipped")
        await ui.press("x")
        await ui.told("m ships with kerneltui, so it cannot be deleted")
        await ui.press("enter")
        await ui.sees("125% of torch.compile", "export m --as patch")
        await ui.press("x")
        await ui.told("m ships with kerneltui, and is read-only")
        await ui.press("enter")
        await ui.sees("m.layer", "read-only")


async def test_a_check_of_other_kernels_says_so():
    await suites.append(path := await suites.model(), Checked(suites.CHECK, {"layer": "b0"}))
    suite = await read_suite(path)
    saved = sum(suite.members[name].share * (1 - 1 / max(1, best_speedup(suite, name))) for name in suite.sessions)
    text = " ".join(map(plain, suite_status.header("m", suite, True, 80)))
    assert f"projected {1 / (1 - saved):.0%} of eager" in text and "measured with earlier kernels 125%" in text


async def test_a_suite_of_problems_shows_its_score_and_what_it_lacks():
    path = await suites.problems(2)
    path.with_name("k.p1.ktui").unlink()
    suite = await read_suite(path)
    assert "1 of 3 correct" in plain(suite_status.header("k", suite, True, 80)[1])
    assert "reading" in plain(members.row(await read_suite(path, sessions=False), "p0", 2, 76))
    for name, state, why in (
        ("p0", "done", "branch"),
        ("p1", "unreadable", "not beside"),
        ("bad", "refused", "no Model"),
    ):
        for width in (20, 76, 196):
            assert measure(members.row(suite, name, 2, width)) == width
        assert state in plain(members.row(suite, name, 2, 76))
        assert why in " ".join(map(plain, members.describe(suite, name, 76)))


def test_newer_actions_give_way_to_the_keys_that_a_user_has_set():
    keymap = Keymap({"promote": "P", "go": "p", "fork": "F"})
    assert (keymap["favour"], keymap["go"], keymap["fork"], keymap["follow"]) == ("P", "p", "F", "ctrl+f")
