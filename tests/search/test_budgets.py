import asyncio
import itertools
import random
import threading

import pytest

from kerneltui.control.models import PriceNeededError
from kerneltui.policy import budget
from kerneltui.records import events as ev
from kerneltui.records.config import SearchConfig
from kerneltui.records.models import ModelSpec, Usage
from kerneltui.store.file import SessionFile
from tests.endpoint import HttpAnswer, Stream
from tests.search.kit import Doubles, Search, code, idea_of, ideas
from tests.store.kit import sql

PRICED = {"price": (3.0, 15.0)}


class Till:
    """Bills each request as it arrives, as a server that obeys caps and whose tokens are as short as they can be."""

    def __init__(self, author, endpoint, output):
        self.endpoint, self.bills = endpoint, []
        ideas, write = author.ideas, author.write
        author.ideas = lambda prompt: self.bill(prompt, ideas(prompt), 500)
        author.write = lambda prompt: self.bill(prompt, write(prompt), output)

    def bill(self, prompt, text, output):
        billed = min(output, self.endpoint.current.cap or output)
        self.bills.append((len(prompt.encode()), billed))
        if not isinstance(text, str):
            return text
        usage = {"prompt_tokens": len(prompt.encode()), "completion_tokens": billed}
        return Stream(thinking="hmm", finish="length", usage=usage) if billed < output else Stream(text, usage=usage)

    @property
    def tokens(self):
        return sum(map(sum, self.bills))

    @property
    def usd(self):
        return sum(3 * prompt + 15 * output for prompt, output in self.bills) / 1e6


def stages(session):
    return sorted(branch.stage for branch in session.branches.values())


@pytest.mark.parametrize(("output", "limit"), [(1000, 40_000), (100_000, 400_000)])
async def test_the_token_budget_is_never_passed_and_can_be_raised(new, author, endpoint, output, limit):
    till = Till(author, endpoint, output)
    search = await new(rounds=1, ideas=4, branches=2, max_tokens=limit)
    session = await search.run()
    assert limit / 2 < till.tokens == session.usage.tokens <= limit
    assert session.state == "done" and "reached the token budget" in session.reason
    assert "cancelled" in stages(session)

    await search.change(max_tokens=10**7)
    session = await search.run()
    assert [branch.verdict.outcome for branch in session.branches.values()] == ["correct"] * 8


async def test_a_dollar_budget_needs_a_price_and_is_never_passed(new, author, endpoint):
    till = Till(author, endpoint, 20_000)
    with pytest.raises(PriceNeededError, match="--price IN,OUT"):
        await new(max_usd=2)
    assert not endpoint.requests
    session = await (await new(ideas=4, branches=2, max_usd=2, new=PRICED)).run()
    assert 1.5 < till.usd <= 2 and session.usage.cost_usd == pytest.approx(till.usd)
    assert session.reason.startswith(f"reached the dollar budget: ${till.usd:.2f} of $2.00")
    assert all(branch.verdict.outcome == "correct" for branch in session.branches.values() if branch.verdict)


@pytest.mark.parametrize("limit", [{"max_tokens": 10**6}, {"max_usd": 20, "new": PRICED}])
async def test_a_roomy_budget_keeps_requests_parallel_and_long_replies_whole(new, author, endpoint, limit):
    together, write = threading.Barrier(8), author.write
    author.write = lambda prompt: (together.wait(120), write(prompt))[1]
    Till(author, endpoint, 100_000)
    session = await (await new(rounds=1, ideas=4, branches=2, **limit)).run()
    assert endpoint.most_active == 8 and len(endpoint.requests) == 9 and stages(session) == ["judged"] * 8


async def test_a_reply_that_its_share_cut_off_is_asked_for_again_with_more(new, author, endpoint):
    Till(author, endpoint, 40_000)
    session = await (await new(rounds=1, ideas=1, max_tokens=150_000)).run()
    first, second = (request.cap for request in endpoint.requests[1:])
    assert first < 40_000 <= second and session.branches["b1"].verdict.outcome == "correct"


async def test_a_reply_that_the_users_own_cap_cut_off_costs_its_branch(new, author, endpoint):
    Till(author, endpoint, 40_000)
    search = await new(rounds=1, ideas=1, max_tokens=10**6)
    await search.send(ev.Configured({"models": [{"name": "m", "base_url": endpoint.url, "max_output_tokens": 900}]}))
    session = await search.run()
    assert [request.cap for request in endpoint.requests] == [900, 900]
    assert "raise max_output_tokens" in session.branches["b1"].verdict.reason


@pytest.mark.parametrize("limit", [{"max_tokens": 3000}, {"max_usd": 0.01, "new": PRICED}])
async def test_a_budget_too_small_for_one_request_says_so_and_spends_nothing(new, endpoint, limit):
    session = await (await new(**limit)).run()
    assert session.state == "done" and "too small for one useful request" in session.reason
    assert not endpoint.requests


async def test_a_prompt_that_passes_the_budget_is_not_sent_and_holds_up_no_other(new, endpoint):
    search = await new(rounds=1, ideas=2, max_tokens=60_000, hold_ideas=True)
    search.start(headless=False)
    await search.until(lambda session: session.gate)
    async with await SessionFile.open(search.path) as file:
        await file.append(ev.IdeaEdited("i1", "idea 1", "語" * 20_000), ev.Continued())
    session = await search.task
    assert [idea_of(prompt) for prompt in endpoint.prompts("write")] == ["idea 2"]
    assert stages(session) == ["cancelled", "judged"] and "token budget" in session.reason


async def test_each_paid_try_of_a_broken_stream_needs_its_own_reservation(new, author, endpoint):
    author.write = lambda prompt: Stream("half", broken=True)
    till = Till(author, endpoint, 100_000)
    session = await (await new(rounds=1, ideas=2, max_usd=2, new=PRICED)).run()
    assert len(endpoint.prompts("write")) > 2 and till.usd <= session.usage.cost_usd <= 2
    assert session.usage.estimated and "dollar budget" in session.reason


async def test_a_lost_reply_is_asked_for_four_times_and_then_costs_its_branch(new, author, endpoint):
    tries = itertools.count()
    author.write = lambda prompt: code() if idea_of(prompt) == "idea 2" and next(tries) else Stream("x", finish="abort")
    session = await (await new(rounds=1)).run()
    assert [branch.verdict.outcome for branch in session.branches.values()] == ["rejected", "correct"]
    assert len(endpoint.prompts("write")) == 4 + 2


async def test_requests_cut_off_by_a_kill_or_a_stop_count_at_their_reservation(new, author, endpoint, tmp_path):
    release, write = threading.Event(), author.write
    author.write = lambda prompt: Stream(events=[lambda: release.wait(60)])
    till = Till(author, endpoint, 100_000)
    search = await new(rounds=1, ideas=2, max_usd=3, new=PRICED)
    search.start()
    await search.until(lambda session: len(till.bills) == 3)
    killed = Search(tmp_path / "killed.ktui", Doubles())  # the file as a kill would leave it
    await asyncio.to_thread(sql, search.path, "VACUUM INTO ?", str(killed.path))  # a plain copy may catch half a write
    await search.send(ev.StopRequested())
    stopped = await search.task
    release.set()
    assert till.usd <= stopped.usage.cost_usd <= 3 and stopped.usage.estimated
    assert budget.usage_with_lost(await killed.session()).cost_usd == pytest.approx(stopped.usage.cost_usd)

    author.write = lambda prompt: till.bill(prompt, write(prompt), 100_000)
    session = await killed.run()
    assert till.usd <= session.usage.cost_usd <= 3 and session.usage.estimated and len(till.bills) > 3


async def test_a_request_stopped_while_it_waits_out_a_rate_limit_costs_nothing(new, author, endpoint, monkeypatch):
    author.ideas = lambda prompt: HttpAnswer(429, headers={"Retry-After": 500})
    waiting, sleep = asyncio.Event(), asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (seconds == 500 and waiting.set(), sleep(seconds))[1])
    search = await new(max_tokens=10**6)
    search.start()
    await waiting.wait()
    await search.send(ev.StopRequested())
    assert (await search.task).usage == Usage()


async def test_a_command_is_stopped_at_the_budget_and_its_limits_are_told(new):
    script = f"""cmd:if [ $KERNELTUI_TASK = ideas ]; then echo '{ideas("a", "b")}'; else yes; fi"""
    session = await (await new(rounds=1, models=(script,), max_tokens=50_000)).run()
    assert 25_000 < session.usage.tokens <= 50_000 and "token budget" in session.reason
    assert ["is a command" in note.event.text for note in session.notes] == [True]


async def test_a_server_that_bills_past_the_cap_is_named_and_reserved_for(new, author):
    usage, ideas_, write = {"prompt_tokens": 100_000, "completion_tokens": 100_000}, author.ideas, author.write
    author.ideas = lambda prompt: Stream(ideas_(prompt), usage=usage)
    author.write = lambda prompt: Stream(write(prompt), usage=usage)
    session = await (await new(rounds=1, ideas=4, max_tokens=700_000)).run()
    assert session.usage.tokens == 600_000
    assert "billed more" in session.notes[0].event.text


async def test_a_bill_above_the_known_price_raises_later_reservations(new, author, endpoint):
    def dear(text, output):
        output = min(output, endpoint.current.cap)
        return Stream(
            text, usage={"prompt_tokens": 1000, "completion_tokens": output, "cost": 4 * (3e3 + 15 * output) / 1e6}
        )

    ideas_, write = author.ideas, author.write
    author.ideas, author.write = lambda prompt: dear(ideas_(prompt), 500), lambda prompt: dear(write(prompt), 100_000)
    session = await (await new(rounds=1, ideas=4, max_usd=5, new=PRICED)).run()
    assert 3 < session.usage.cost_usd <= 5


def test_no_order_of_requests_and_bills_passes_a_budget():
    dice = random.Random(15)
    for _ in range(300):
        config = SearchConfig("cpu", max_tokens=dice.choice([None, 10**5, 10**7]), max_usd=10 ** dice.uniform(-1, 2))
        prices = {"usd_per_million_input": dice.choice([0, 3]), "usd_per_million_output": dice.choice([0, 15, 600])}
        spec = ModelSpec("m", max_output_tokens=dice.choice([None, 500, 300_000]), **prices)
        costs, used, held = budget.ModelCosts(), Usage(), []
        for _ in range(60):
            demand = costs.demand(spec, "write", dice.randrange(100, 50_000), dice.choice([0, 0, 20_000]))
            if cap := budget.choose_cap(config, sum(held, used), demand, dice.randrange(1, 9), len(held)):
                assert demand.least <= cap <= demand.ceiling
                held.append(demand.reservation(cap))
            if held and dice.random() < 0.5:
                used += (billed := dice.choice([held.pop(), Usage(100, 0, 100, cost_usd=0)]))
                costs.learn_length("write", billed)
            total = sum(held, used)
            assert (total.cost_usd or 0) <= config.max_usd and total.tokens <= (config.max_tokens or 10**12)


async def test_the_time_budget_ends_a_search_in_mid_round(new):
    search = await new(max_minutes=0.005)
    search.doubles.may_judge.clear()
    session = await search.run()
    assert (session.state, session.reason) == ("done", "reached the time budget: 0.005 minutes")
    assert session.running_seconds >= 0.29


QUOTA = HttpAnswer(429, "You exceeded your current quota", "insufficient_quota")


async def test_a_spent_quota_pauses_with_the_cause_and_nothing_is_lost(new, author):
    both = threading.Barrier(2)  # or one could leave after the test has looked, and pause the search again
    write, author.write = author.write, lambda prompt: (both.wait(120), QUOTA)[1]
    search = await new(rounds=1)
    search.start(headless=False)
    session = await search.until(lambda s: s.state == "waiting" and all(r.answered for r in s.requests.values()))
    assert "quota" in session.reason
    author.write = write
    await search.send(ev.Continued())
    session = await search.task
    assert [branch.verdict.outcome for branch in session.branches.values()] == ["correct"] * 2


async def test_headless_an_outage_exits_with_1_and_resumes(new, author, endpoint):
    write, author.write = author.write, lambda prompt: QUOTA
    search = await new(rounds=1)
    session = await search.run()
    assert (session.state, search.ending.status) == ("stopped", 1) and "quota" in session.reason
    author.write = write
    session = await search.run()
    assert len(endpoint.prompts("ideas")) == 1
    assert [branch.verdict.outcome for branch in session.branches.values()] == ["correct"] * 2
