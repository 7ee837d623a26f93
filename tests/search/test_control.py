"""`--strategy best-of-n`."""

import re

import pytest

from kerneltui.bank.entries import read_bank, user_bank
from kerneltui.cli.common.summary import session_json
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from tests.bank.test_bank import add_entry
from tests.search.kit import code, ideas


async def test_no_attempt_sees_another_or_the_bank_and_each_is_repaired_and_tuned(new, author, endpoint):
    add_entry("banked", None, "speed: 50")
    author.ideas = lambda prompt: ideas("take the loop of @b1")
    author.write = lambda prompt: code(f"attempt {next(author.numbers)}", "verdict: wrong")
    author.repair = lambda prompt: code(re.search(r"// (attempt \d)", prompt)[1], "speed: 2", "tune: A = 1, 1.1")
    search = await new(strategy="best-of-n", rounds=1, ideas=1)
    await search.run()
    for command in (ev.Promoted("b2"), ev.Hinted("go on", on="b2"), ev.Configured({"strategy": "search"})):
        with pytest.raises(InputError, match=r"best-of-n|strategy"):
            await search.send(command)
    await search.change(rounds=2, strategy="best-of-n")
    session = await search.run()

    assert [branch.kind for branch in session.branches.values()] == ["write", "repair", "tune"] * 2
    assert session.branches[session.best].speedup == pytest.approx(2.2) and not session.rounds[1].seeds
    assert session_json("s", session)["strategy"] == "best-of-n" and session.config.plateau == 0
    first, second = (re.sub(r"The strongest PyTorch.*? ms\. |\n- \w+: .*", "", p) for p in endpoint.prompts("ideas"))
    assert first == second
    assert len({re.sub(r"The strongest PyTorch.*? ms\. ", "", p) for p in endpoint.prompts("write")}) == 1
    assert "attempt 1" not in endpoint.prompts("repair")[1]
    assert not any("banked" in request.prompt for request in endpoint.requests)
    assert list(read_bank(session.problem, "cpu").entries) == ["banked"]


async def test_the_control_needs_a_model_and_takes_no_seed(new):
    add_entry("banked")
    with pytest.raises(InputError, match="best-of-n needs a model"):
        await new(strategy="best-of-n", models=())
    with pytest.raises(InputError, match="no kernel to start from"):
        await new(strategy="best-of-n", new={"seeds": (user_bank() / "twice/cpu/banked",)})
