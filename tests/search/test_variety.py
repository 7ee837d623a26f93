"""Ideas that are twins, and ideas that deserve a second try."""

from kerneltui.policy.repeats import near_twin
from kerneltui.records.session import Idea
from kerneltui.records.verdict import KernelInfo
from tests.search import kit
from tests.search.kit import code, idea_of, ideas


def test_the_same_change_in_other_words_is_a_twin():
    plan = "Reads and writes share the bus, so let every block load at once and then store at once."
    idea = Idea("i1", 1, "Chip-wide alternating read and write phases", "model", "memory", plan, "b1", "m")
    assert near_twin(idea, "Read and write phases to cut DRAM turnaround", "Let every block load, then store at once.")
    assert not near_twin(idea, "Read and write 16 bytes in both phases", "Wider accesses halve the instructions.")
    assert not near_twin(idea, "Keep the row in registers", plan)


async def test_each_seed_sees_what_is_taken_and_a_twin_is_dropped(new, author, endpoint):
    replies = [("one", "two", "three"), ("stream the encoding along K",), ("stream encoding along rows",), ("unroll",)]
    author.ideas = lambda prompt: ideas(*replies.pop(0))
    session = await (await new(ideas=3)).run()
    assert [session.ideas[key].title for key in session.rounds[1].ideas] == ["stream the encoding along K", "unroll"]
    taken = [prompt.partition("# Already taken")[2] for prompt in endpoint.prompts("ideas")]
    assert ["why stream the encoding along K" in text for text in taken] == [False, False, True, True]


async def test_a_slow_try_is_explained_and_its_idea_may_come_once_more(new, author, endpoint, monkeypatch):
    kernels, correct = (KernelInfo("tiles", spill_bytes=312, time_ms=1.5, grid=(1,), block=(64,)),), kit.correct
    monkeypatch.setattr(kit, "correct", lambda speed, **more: correct(speed, kernels=kernels, **more))
    titles = iter(["design", *["wider tiles than in @b2"] * 3])
    author.ideas = lambda prompt: ideas(next(titles))
    author.write = lambda prompt: code(next(author.numbers), f"speed: {2 if idea_of(prompt) == 'design' else 0.5}")
    session = await (await new(rounds=4, ideas=1, beam=1)).run()
    assert [len(round_.ideas) for round_ in session.rounds] == [1, 1, 1, 0]
    said = "wider tiles than in @b2: 2 ms; tiles: 1.5 ms, 1 block of 64 threads on 2 SMs, 312 bytes spilled"
    assert [said in prompt for prompt in endpoint.prompts("ideas")] == [False, False, True, True]
