"""Sessions that wait for a slow model together, and take the device in turn."""

import asyncio
import threading

import pytest

from kerneltui.policy import funding
from kerneltui.policy import suite as policy
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.records.suite import Favoured, Skipped
from kerneltui.search.options import EngineOptions
from kerneltui.search.services import judge_spec
from kerneltui.settings.file import Settings
from kerneltui.store.suites import read_suite
from kerneltui.suite.commands import send
from kerneltui.suite.devices import Devices as Lender
from kerneltui.suite.devices import Seat
from tests.search.kit import CPU, H100, Doubles, code
from tests.search.test_budgets import Till
from tests.suite.kit import Devices, Run


@pytest.fixture(autouse=True)
def free_starts(monkeypatch, quick_suite):
    monkeypatch.setattr("kerneltui.suite.devices.LEAST_START_SECONDS", 0)


@pytest.fixture
def replies(author):
    """No ideas come until it is set."""
    go, ideas = threading.Event(), author.ideas
    author.ideas = lambda prompt: go.wait(120) and ideas(prompt)
    yield go
    go.set()


def asking(suite):
    return "".join(name for name, one in suite.sessions.items() if any(not r.answered for r in one.requests.values()))


async def test_all_ask_at_once_and_one_judge_is_in_memory(endpoint, author, replies):
    author.repair, author.write = author.write, lambda prompt: code(f"note: {id(prompt)}", "verdict: wrong")
    till = Till(author, endpoint, 3000)
    run = await Run.of("abc", endpoint.url, max_tokens=600_000)
    run.start()
    suite = await run.until(lambda suite: asking(suite) == "abc")
    assert sum(policy.committed(one).tokens for one in suite.sessions.values()) <= 600_000
    replies.set()
    suite = await run.task
    assert suite.state == "done" and run.devices.most_open == 1 and till.tokens
    assert [one.branches[one.best].kind for one in suite.sessions.values()] == ["repair"] * 3


async def test_pause_skip_and_held_ideas_reach_all_that_run(endpoint, replies):
    run = await Run.of("abc", endpoint.url, hold_ideas=True)
    run.start()
    await run.until(lambda suite: asking(suite) == "abc")
    await send(run.path, ev.Paused())
    await run.until(lambda suite: all(one.paused for one in suite.sessions.values()))
    await send(run.path, Skipped("b"))
    await send(run.path, ev.Continued())
    await run.until(lambda suite: asking(suite) == "ac" and not any(one.paused for one in suite.sessions.values()))
    replies.set()
    await run.until(lambda suite: suite.state == "waiting" and all(suite.sessions[name].gate for name in "ac"))
    assert not endpoint.prompts("write")
    await send(run.path, ev.Continued())
    assert list(policy.kernels(await run.task)) == ["a", "c"]


@pytest.mark.parametrize(("tokens", "first"), [(None, "abc"), (400_000, "abc"), (170_000, "ac"), (130_000, "a")])
async def test_a_small_budget_is_kept_for_the_best(endpoint, tokens, first):
    run = await Run.of("abc", endpoint.url, rounds=3, max_tokens=tokens)  # a round is guessed at 40,000
    await send(run.path, Favoured("a"))
    assert funding.funded(await read_suite(run.path)) == set(first)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [60_000, 200_000, 400_000])
async def test_the_budget_holds_and_is_used_when_rounds_cost_more_than_guessed(endpoint, author, tokens):
    till = Till(author, endpoint, 30_000)
    run = await Run.of("abcd", endpoint.url, rounds=9, max_tokens=tokens)
    suite = await run.run()
    assert tokens / 2 < till.tokens == policy.suite_usage(suite).tokens <= tokens
    assert (suite.state, suite.stop_cause, run.devices.most_open) == ("done", "budget", 1)


@pytest.fixture
async def seats(endpoint):
    """Two sessions' seats at one device, with no engine."""
    suite = await read_suite((await Run.of("ab", endpoint.url, target="cpu")).path)
    lender, made = Lender(suite, [0], lambda: 0), Devices()
    for name, session in suite.sessions.items():
        seat = lender.seats[name] = Seat(name, lender, made)
        seat.hear(session, ev.RecordedEvent(0, 0.0, ev.Noted("")))
        seat.judges(judge_spec(session.problem, session.config, "", Settings()), EngineOptions(), print)
    return lender, made, *lender.seats.values()


async def test_a_judge_is_kept_through_a_wait_that_is_shorter_than_its_start(seats):
    lender, made, a, b = seats
    await a.start()
    lender.start_seconds["a"] = 100
    a.hear(lender.suite.sessions["a"], ev.RecordedEvent(1, 0.0, ev.Asked("r1", "ideas", 0, "m", "", "")))
    lender.reply_seconds.append(50)
    waiting = asyncio.create_task(b.start())
    await asyncio.sleep(0.01)
    assert made.order == "a" and not a.is_away
    lender.reply_seconds.extend([500, 500])
    lender.deal()
    await waiting
    assert (made.order, made.most_open) == ("ab", 1)
    await a.start()  # as at its next turn
    assert made.order == "ab"


async def test_the_timing_of_a_form_gives_way_and_is_taken_up_again(seats, monkeypatch):
    lender, made, a, b = seats
    begun, rivals = asyncio.Event(), Doubles.rivals

    async def slow_at_first(self, known=()):
        if not begun.is_set():
            begun.set()
            await asyncio.Event().wait()
        async for rival in rivals(self, known):
            yield rival

    async def forms():
        return [rival.name async for rival in a.rivals()]

    monkeypatch.setattr(Doubles, "rivals", slow_at_first)
    await a.start()
    lender.start_seconds["a"], timing = 0, asyncio.create_task(forms())
    await begun.wait()
    await b.start()
    await b.close()
    assert await timing == ["torch.compile"] and (made.order, made.most_open) == ("aba", 1)


async def test_a_judge_does_not_restart_on_another_model_of_card(seats, monkeypatch):
    lender, made, a, _ = seats
    spec = judge_spec(
        lender.suite.sessions["a"].problem, lender.suite.config.changed({"target": "cuda"}), "", Settings()
    )
    a.judges(spec, EngineOptions(), print)
    await a.start()
    await a.close()
    monkeypatch.setattr(Doubles.__init__, "__defaults__", (H100, True))
    with pytest.raises(InputError, match=f"measured on {CPU.name}, and this is {H100.name}"):
        await a.counters(None)
    assert made.made[-1].spec.device_name == CPU.name and not made.made[-1].open
