import asyncio
import time

from kerneltui.control import detach
from kerneltui.records import events as ev
from kerneltui.settings.local_state import keep_local_state
from kerneltui.tui.screens.session import SessionScreen
from tests.endpoint import Endpoint
from tests.tui import synthetic
from tests.tui.cockpit import cockpit


async def test_prune_promote_and_inject_and_their_undoing(live):
    async with cockpit(live.file.path) as ui:
        session, best = ui.session, ui.session.best
        await ui.press("x")
        await ui.sees(f"✂ {best}")
        assert session.best != best
        await ui.press("p")
        await ui.told("restore it first")
        await ui.press("x")
        await ui.sees(f"★ {best}")
        await ui.press("p")
        await ui.sees(f"▲ {best}")
        await ui.press("i", *"a[i]", "enter", "b", "ctrl+s")
        await ui.sees(f"next, on {best}")
        await ui.press("i", "r", "tab", "left", "enter")
        await ui.sees("§ r")
        stored = await live.file.load()
        assert [*stored.hints.values(), *stored.rules.values()] == [
            ev.Hinted("a[i]\nb", best),
            ev.Hinted("r", None, True),
        ]
        await ui.press("4", "x")
        await ui.until(lambda: not session.hints)
        await ui.press("u")
        await ui.until(lambda: not session.rules)
        await live.file.append(ev.RoundStarted(2, (best,)))
        await ui.until(lambda: not session.promotions)
        await ui.press("u")
        await ui.told("Nothing to undo")


async def test_a_hint_typed_while_its_box_is_slow_to_open_runs_no_command(live, monkeypatch):
    async def late(screen):
        await asyncio.sleep(1.5)
        inject(screen)

    inject = SessionScreen.action_inject
    monkeypatch.setattr(SessionScreen, "action_inject", late)
    monkeypatch.setattr("kerneltui.tui.base._DRAIN_SECONDS", 0.2)
    monkeypatch.setattr("kerneltui.tui.base._DRAIN_LOOKS", 300)
    async with cockpit(live.file.path) as ui:
        await ui.press("i", *"xp", "ctrl+s")
        stored = await live.file.load()
        assert ([hint.text for hint in stored.hints.values()], stored.cuts) == (["xp"], set())


async def test_a_key_that_does_not_apply_says_why(past):
    async with cockpit(past) as ui:
        reasons = {
            "c": "no error that names a line", "n": "Search first", "space": "The search is done", "S": "already done",
            "full_stop": "latest round", "h p": "is an idea", "e": "past editing", "g x": "Choose a branch or an idea",
            "d": "This is the problem", "i ctrl+s": None,
        }  # fmt: skip
        for keys, reason in reasons.items():
            await ui.press(*keys.split())
            await (ui.told(reason) if reason else ui.sees("the hint is empty"))


async def test_the_gate_shows_the_plan_and_reports_presence(live):
    async with cockpit(live.file.path, (80, 24)) as ui:
        await live.file.append(ev.StateChanged("waiting"), ev.GateChanged(deadline=time.time() + 300))
        await ui.sees("Round 2 in ", "any key holds it", f"seeds {ui.session.best}", "4 ideas, 8 branches", "$0.")
        before = time.time()

        async def watched_without_a_key():
            return await live.file.last_key() == 0

        async def key_reported():
            return await live.file.last_key() >= before

        await ui.until(watched_without_a_key)
        await ui.press("w")
        await ui.fill(ideas="0")
        await ui.press("enter")
        await ui.sees("ideas must be a number above 0")
        await ui.fill(ideas="6", max_tokens="2M")
        await ui.sees("6 ideas, 12 branches")
        await ui.press("enter")
        await ui.sees("/2.0M tok")
        assert (await live.file.events())[-1].event == ev.Configured({"ideas": 6, "max_tokens": 2_000_000})
        await ui.until(key_reported)
        await ui.press("space")
        await ui.until(lambda: ui.session.gate_passed)
    assert await live.file.last_key() is None


async def test_models_are_picked_from_the_endpoints_list(live):
    keep_local_state(synthetic.SESSION_ID)
    with Endpoint(lambda task, prompt: "ok", models=("small", "large")) as endpoint:
        await live.file.append(
            ev.Configured({"models": [{"name": "small", "model": "small", "base_url": endpoint.url}]})
        )
        async with cockpit(live.file.path) as ui:
            await ui.press("w", "shift+tab")
            await ui.sees("● small", "○ large")
            await ui.press("down", "down", "space", "ctrl+s")
            await ui.until(lambda: [spec.name for spec in ui.session.config.models] == ["small", "large"])


async def test_held_ideas_can_be_edited_and_dropped(live):
    first, second = live.idea("b1"), live.idea("b1")
    await live.file.append(first, second, ev.StateChanged("waiting"), ev.GateChanged("ideas"))
    async with cockpit(live.file.path) as ui:
        await ui.sees("The ideas are held", "No code is paid for yet")
        await ui.select(first.id)
        await ui.press("e", *"No ", "ctrl+s")
        await ui.sees(f"# No {first.title}")
        await ui.select(second.id)
        await ui.press("x")
        await ui.until(lambda: ui.session.ideas[second.id].pruned)


async def test_pause_continue_and_stop(live):
    async with cockpit(live.file.path) as ui:
        await ui.press("space")
        await ui.until(lambda: ui.session.paused)
        await ui.press("space")
        await ui.until(lambda: not ui.session.paused)
        await live.file.append(ev.Paused("the key was refused"), ev.StateChanged("waiting", "the key was refused"))
        await ui.sees("paused", "the key was refused", "space continue")
        await ui.press("S")
        await ui.sees("Stop the search?")
        assert not ui.session.stop_requested
        await ui.press("enter")
        await ui.sees("Stopping…")


async def test_someone_elses_session_runs_nothing_until_the_operator_agrees(past, monkeypatch):
    started = []

    async def start_engine(path):
        started.append(path)

    monkeypatch.setattr(detach, "start_engine", start_engine)
    async with cockpit(past) as ui:
        await ui.press("plus")
        await ui.sees("Run someone else's code?", "http://127.0.0.1:9/v1")
        await ui.press("escape", "f")
        await ui.sees("Run its code")
        await ui.press("ctrl+s")
        await ui.sees("nothing runs until")
        assert not started
        await ui.press("escape", "space")
        await ui.sees("Run someone else's code?")
        await ui.press("enter")
        await ui.until(lambda: started == [past])


async def test_the_screen_is_painted_again_when_a_message_lapses(past, monkeypatch):
    async with cockpit(past) as ui:
        later, call_later = [], ui.app.call_later

        def noting(callback, *arguments, **options):
            later.append(callback)
            return call_later(callback, *arguments, **options)

        monkeypatch.setattr(ui.app, "call_later", noting)
        monkeypatch.setattr("kerneltui.tui.base.MESSAGE_SECONDS", 0.0)
        ui.app.say("brief")
        await ui.until(lambda: ui.app.screen.refresh in later)
        await ui.until(lambda: not ui.app._notifications)
