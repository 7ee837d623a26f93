import re
import threading

import pytest

from kerneltui.records.verdict import Verdict
from kerneltui.settings.file import settings_path
from kerneltui.store.file import SessionFile
from tests.endpoint import Endpoint, HttpAnswer, Stream
from tests.search.kit import Author, Doubles, code, idea_of, ideas


async def test_the_best_seeds_the_next_round_and_prompts_know_what_was_tried(new, endpoint):
    search = await new(rounds=2, ideas=2, branches=2, beam=1)
    session = await search.run()

    assert (session.state, session.reason) == ("done", "reached the round limit: 2 rounds")
    assert [len(round_.branches) for round_ in session.rounds] == [4, 4]
    fastest = max((session.branches[b] for b in session.rounds[0].branches), key=lambda branch: branch.speedup)
    assert session.rounds[1].seeds == (fastest.id,)
    assert {session.branches[b].parent for b in session.rounds[1].branches} == {fastest.id}
    first, second = endpoint.prompts("ideas")
    assert "2 whole designs" in first and "Test CPU" in first and "**fp32**" in first
    assert f"// speed: {fastest.speedup:.1f}" in second and "memory-bound" in second
    assert "idea 1 -> b" in second and "idea 2 -> b" in second
    assert len({request.body["messages"][0]["content"] for request in endpoint.requests}) == 1
    assert session.compiled.time_ms == 0.8 and not search.doubles.open
    async with await SessionFile.open(search.path) as file:
        request = session.requests[fastest.request]
        assert "Write this design" in await file.text(request.asked.user)
        assert "Here it is." in await file.text(request.answered.reply)


@pytest.mark.parametrize(("speed", "said"), [(2.001, "a tie with its seed"), (1.5, "-25.0% speed over its seed")])
async def test_the_history_tells_a_tie_from_a_change(new, author, endpoint, speed, said):
    author.write = lambda prompt: code(idea_of(prompt), f"speed: {2 if 'Write this design' in prompt else speed}")
    await (await new(rounds=3, ideas=1, beam=1)).run()
    assert f"{speed:.0%} of eager, {said}" in endpoint.prompts("ideas")[-1]


async def test_the_history_keeps_the_advice_at_the_end_of_a_failure(new, endpoint):
    reason = "uneven rows: " + "an error and its place, " * 14 + "Does one scale serve values of many sizes?"

    class Wrong(Doubles):
        async def judge(self, build, confirm=False):
            return Verdict("wrong", reason)

    await (await new(doubles=Wrong(), rounds=2, ideas=1, repairs=0)).run()
    assert f"never correct (wrong: {reason})" in endpoint.prompts("ideas")[-1]


async def test_a_branch_is_judged_while_another_is_still_written(new, author):
    release, write = threading.Event(), author.write
    author.write = lambda prompt: (idea_of(prompt) == "idea 2" and release.wait(60), write(prompt))[1]
    search = await new(rounds=1)
    search.start()
    session = await search.until(lambda session: session.best)
    assert [branch.stage for branch in session.branches.values()] == ["judged", "writing"]
    release.set()
    assert not (await search.task).unjudged


@pytest.mark.parametrize(("repairs", "kinds"), [(2, ["write", "repair", "repair"]), (0, ["write"])])
async def test_a_failure_goes_back_with_its_error_a_limited_number_of_times(new, author, endpoint, repairs, kinds):
    author.write = lambda prompt: code("build: fails")
    author.repair = lambda prompt: code("verdict: wrong")
    session = await (await new(rounds=1, ideas=1, repairs=repairs)).run()

    assert [branch.kind for branch in session.branches.values()] == kinds
    assert session.best is None and session.state == "done"
    if repairs:
        assert [branch.parent for branch in session.branches.values()] == [None, "b1", "b2"]
        first, second = endpoint.prompts("repair")
        assert "kernel.cpp:3: error: 'oops'" in first and "/tmp/build" not in first
        assert "at [7] expected 1.5" in second and "'oops'" in second


@pytest.mark.parametrize("reply", ["I cannot.", Stream("```cpp\nint x", finish="length"), HttpAnswer(400, "flagged")])
async def test_an_unusable_reply_costs_one_branch(new, author, endpoint, reply):
    author.write = lambda prompt: reply if idea_of(prompt) == "idea 1" else code("speed: 2")
    session = await (await new(rounds=1)).run()
    assert [branch.verdict.outcome for branch in session.branches.values()] == ["rejected", "correct"]
    assert not endpoint.prompts("repair")


async def test_unusable_ideas_are_asked_for_once_more(new, author, endpoint):
    author.ideas = lambda prompt: "no JSON here"
    session = await (await new(rounds=1)).run()
    assert len(endpoint.requests) == 2 and session.finished_rounds == 1
    assert "no ideas came" in session.notes[0].event.text


async def test_repeated_ideas_are_dropped(new, author):
    replies = iter(
        [ideas("Use vector loads", "use the vector load!", "Tile by 64"), ideas("Vector loads", "Tile by 32")]
    )
    author.ideas = lambda prompt: next(replies)
    session = await (await new(beam=1)).run()
    assert [idea.title for idea in session.ideas.values()] == ["Use vector loads", "Tile by 64", "Tile by 32"]


async def test_the_same_compiled_code_is_judged_once(new, author):
    author.write = lambda prompt: code("speed: 2", f"note: {next(author.numbers)}")
    search = await new(rounds=1, branches=2)
    session = await search.run()
    assert [confirm for _, confirm in search.doubles.judged] == [False, True]
    assert sorted(str(branch.same_as) for branch in session.branches.values()) == ["None", *[session.best] * 3]


async def test_a_would_be_best_that_fails_its_confirmation_is_never_crowned(new, author):
    author.write = lambda p: code("speed: 9", "confirmed: crashed") if idea_of(p) == "idea 1" else code("speed: 2")
    session = await (await new(rounds=1, repairs=0)).run()
    assert session.branches["b1"].verdict.outcome == "crashed"
    assert session.best == "b2" and session.branches["b2"].verdict.confirmed


async def test_tuning_costs_no_tokens_keeps_its_cap_and_its_winner_seeds(new, author, endpoint):
    replies = iter([code("tune: A = 1, 3, 2", "tune: B = 1, 2, 4", "tune: C = 1, 5"), code("speed: 0.5")])
    author.write = lambda prompt: next(replies)
    search = await new(rounds=1, ideas=1, tune=4)
    session = await search.run()

    best = session.branches[session.best]
    assert len(endpoint.requests) == 2 and len(session.branches) == 5
    assert (best.kind, best.source.tune, best.verdict.confirmed) == ("tune", {"A": "3", "B": "4", "C": "1"}, True)
    await search.change(rounds=2)
    session = await search.run()
    assert "// tune: A = 3, 1, 2\n// tune: B = 4, 1, 2" in endpoint.prompts("write")[-1]
    assert re.search(r"Tuned values tried.*: A=3 B=4 C=1: \d+%; .*; as first written: ", endpoint.prompts("ideas")[-1])
    assert session.branches[session.best].source.tune == {"A": "3", "B": "4", "C": "5"}


async def test_a_slower_new_structure_gets_a_second_round(new, author):
    other = 'extern "C" void twice(const float* a, float* b, int n) {\n  while (n--) b[n] = a[n] + fabsf(a[n]);\n}\n'
    script = {"idea 3": code("speed: 0.3", kernel=other), "idea 1": code("speed: 2"), "idea 2": code("speed: 1.9")}
    author.write = lambda prompt: script.get(idea_of(prompt)) or code("speed: 3")
    session = await (await new(rounds=3, beam=2)).run()
    seeds = [session.branches[seed].speedup for seed in session.rounds[2].seeds]
    assert seeds == pytest.approx([3, 0.3])


@pytest.mark.parametrize(
    ("speed", "rounds", "reason"),
    [(2, 3, "reached a plateau: no gain in 2 rounds"), (980, 1, "near the hardware limit: the best runs at 98% of it")],
)
async def test_an_early_stop_says_why_and_more_rounds_override_it(new, author, speed, rounds, reason):
    author.write = lambda prompt: code(f"speed: {speed}")
    search = await new(rounds=9, ideas=1, plateau=2, near_limit=0.97)
    session = await search.run()
    assert (session.state, session.finished_rounds, session.reason) == ("done", rounds, reason)
    assert (await search.run()).finished_rounds == rounds
    await search.change(rounds=rounds + 2)
    assert (await search.run()).finished_rounds == rounds + 2


async def test_models_share_a_search_each_with_its_own_endpoint_and_key(new, monkeypatch):
    monkeypatch.setenv("KEY_A", "secret-key-of-a")
    monkeypatch.setenv("KEY_B", "secret-key-of-b")
    with Endpoint(Author(), key="secret-key-of-a") as a, Endpoint(Author(), key="secret-key-of-b") as b:
        rows = [("thinker", a, "A", "ideas"), ("one", b, "B", "write"), ("two", b, "B", "write")]
        profile = '[models.{}]\nmodel = "test-model"\nbase_url = "{.url}"\nkey_env = "KEY_{}"\nrole = "{}"\n'
        settings_path().parent.mkdir(parents=True)
        settings_path().write_text("".join(profile.format(*row) for row in rows))
        search = await new(models=("thinker", "one", "two"), rounds=1, branches=2)
        session = await search.run()
    assert {request.task for request in a.requests} == {"ideas"}
    assert {request.task for request in b.requests} == {"write"}
    assert {idea.model for idea in session.ideas.values()} == {"thinker"}
    assert [branch.model for branch in session.branches.values()] == ["one", "two", "one", "two"]
    assert b"secret-key" not in search.path.read_bytes()


async def test_prompts_stay_bounded(new, endpoint):
    search = await new(rounds=50, ideas=1, plateau=0, near_limit=0)
    await search.run()
    prompts = endpoint.prompts("ideas")
    assert len(prompts) == 50 and "older ideas, not listed" in prompts[-1]
    assert len(prompts[-1]) < 1.05 * len(prompts[35])


async def test_a_user_s_prompt_file_replaces_the_shipped_one(new, endpoint):
    (folder := settings_path().parent / "prompts").mkdir(parents=True)
    (folder / "write.md").write_text("Mine. {{ nothing }}")
    search = await new(rounds=1)
    await search.run()
    assert search.ending.status == 2 and "write.md" in search.ending.reason and "nothing" in search.ending.reason
    (folder / "write.md").write_text("Mine. {{ idea.title }}", encoding="utf-16")
    await search.run()
    assert sorted(prompt[-13:] for prompt in endpoint.prompts("write")) == ["Mine. idea 1\n", "Mine. idea 2\n"]
