import pytest

from kerneltui.bank.add import add_to_bank
from kerneltui.bank.entries import read_bank, read_folders, user_bank
from kerneltui.control import rejudge_bank
from kerneltui.control.resume import Changes, change_session
from kerneltui.policy.plan import plan_next_round
from kerneltui.problem.source import load_problem
from kerneltui.records import events as ev
from kerneltui.records.errors import InputError
from kerneltui.store.file import SessionFile
from tests.search.kit import H100, KERNEL, MODEL, PROBLEM, Doubles, code, idea_of

CUDA = {"target": "cuda", "new": {"remote": True}}


def add_entry(name, parent=None, *comments, target="cpu"):
    (folder := user_bank() / "twice" / target / name).mkdir(parents=True)
    (folder.parents[1] / "problem.py").write_text(PROBLEM)
    (folder / "model.py").write_text(MODEL)
    kernel = "".join(f"// {comment}\n" for comment in (name, *comments)) + KERNEL
    (folder / ("kernel.cpp" if target == "cpu" else "kernel.cu")).write_text(kernel)
    (folder / "entry.toml").write_text(f'title = "{name}"\n' + (f'parent = "{parent}"\n' if parent else ""))


def titles(session, number):
    return [session.ideas[key].title for key in session.rounds[number].ideas]


async def test_no_model_and_no_bank_says_how_to_set_a_model(new):
    with pytest.raises(InputError, match=r"twice needs a model.*--model"):
        await new(models=())


async def test_a_deep_line_is_followed_through_slower_steps_and_misfits(new):
    for step in range(14):
        comments = ["arch: sm_100a"] if step == 5 else [f"speed: {step + 1 if step % 3 else 0.5}"]
        add_entry(f"step{step}", f"step{step - 1}" if step else None, *comments, target="cuda")
        add_entry(f"side{step}", f"step{step - 1}" if step else None, "speed: 0.9", target="cuda")
    session = await (await new(models=(), rounds=None, ideas=4, doubles=Doubles(H100), **CUDA)).run()

    line = [session.ideas[branch.idea].title for branch in session.lineage(session.best)]
    assert line == [f"step{step}" for step in range(14) if step != 5]
    assert len(session.branches) == 27 and {idea.origin for idea in session.ideas.values()} == {"bank"}
    assert session.reason == "the bank has no more entries to try"
    assert any("step5: it needs sm_100a" in note.event.text for note in session.notes)


@pytest.mark.parametrize(
    ("commands", "following"),
    [([], "fast2"), ([ev.Pruned("b1")], "slow2"), ([ev.Promoted("b2")], "slow2")],
)
async def test_steering_changes_which_entries_come_next(new, commands, following):
    for name, speed in (("fast", 2), ("slow", 1)):
        add_entry(name, None, f"speed: {speed}")
        add_entry(f"{name}2", name)
    search = await new(models=(), rounds=1)
    await search.run()
    await search.send(*commands)
    await search.change(rounds=2, ideas=1)
    assert plan_next_round(await search.session()).branches == 1
    assert titles(await search.run(), 1) == [following]


async def test_a_hint_waits_for_a_model(new, endpoint):
    add_entry("port")
    search = await new(models=(), new={"hints": ("my idea",)})
    session = await search.run()
    assert [hint.text for hint in session.hints.values()] == ["my idea"]
    await change_session(search.path, Changes(("test-model",), endpoint.url), check=True)
    session = await search.run()
    assert titles(session, 1) == ["my idea", "idea 1", "idea 2"] and not session.hints


async def test_winners_join_the_bank_and_start_the_next_search(new, endpoint, tmp_path):
    first = await (await new(beam=1)).run()
    entries = read_bank(first.problem, "cpu")
    [winner] = entries.favourites(1)
    assert winner.facts.speedup == pytest.approx(first.branches[first.best].speedup)
    assert len(entries.ancestors(winner.name)) == 1

    search = await new(rounds=1, beam=1)
    second = await search.run()
    assert search.doubles.judged[0][0] == winner.candidate.kernel
    assert second.rounds[0].seeds == ("b1",) and second.ideas["i1"].origin == "bank"
    assert not any(idea.origin == "bank" for idea in (await (await new(rounds=1, fresh=True)).run()).ideas.values())

    (other := tmp_path / "thrice.py").write_text(PROBLEM.replace("* 2", "* 3"))
    third = await (await new(problem=other, rounds=1)).run()
    assert "Kernels for similar problems" in endpoint.requests[-1].prompt and not third.rounds[0].seeds


async def test_a_line_is_added_once_mended_and_tuned_with_its_side_branches(new, author, tmp_path):
    script = {"idea 1": code("verdict: wrong"), "idea 2": code("speed: 0.5"), "idea 3": code("speed: 0.7")}
    author.write = lambda p: script.get(idea_of(p)) or code("speed: 9", kernel=KERNEL + 'asm("wgmma.fence;");\n')
    author.repair = lambda prompt: code("tune: A = 1, 2")
    search = await new(beam=1, doubles=Doubles(H100), **CUDA)
    session = await search.run()
    async with await SessionFile.open(search.path) as file:
        assert len(await add_to_bank(file, session, tmp_path / "problems", sides=5)) == 4
        assert await add_to_bank(file, session, tmp_path / "problems", sides=5) == []

    bank = read_folders([tmp_path / "problems" / "twice"], "cuda")
    by_title = {entry.facts.title: entry for entry in bank.entries.values()}
    root = by_title["idea 1"]
    assert root.candidate.kernel.startswith("// tune: A = 2, 1")
    assert by_title["idea 4"].candidate.kernel.startswith("// arch: sm_90a")
    assert [by_title[f"idea {n}"].facts.parent for n in (1, 2, 3, 4)] == [None, None, root.name, root.name]


async def test_tunings_of_one_kernel_are_one_entry_with_the_fastest_values(new, author, tmp_path):
    author.write = lambda prompt: code("tune: A = 1, 3, 2")
    search = await new(rounds=1, ideas=1)
    session = await search.run()
    async with await SessionFile.open(search.path) as file:
        written = [await add_to_bank(file, session, tmp_path / "bank", ends=[end]) for end in ("b1", "b2", "b3", "b2")]
    [entry] = read_folders([tmp_path / "bank" / "twice"], "cpu").entries.values()
    assert entry.candidate.kernel.startswith("// tune: A = 3, 1, 2") and entry.facts.speedup == 3
    assert [[path.name for path in paths] for paths in written] == [[entry.name], [entry.name], [], []]


async def test_the_user_s_own_kernel_seeds_round_0_even_if_the_bank_is_faster(new):
    add_entry("fast", None, "speed: 9")
    add_entry("mine", None, "speed: 0.2")
    mine = (user_bank() / "twice" / "cpu" / "mine").rename(user_bank() / "mine")
    session = await (await new(rounds=1, beam=1, new={"seeds": (mine,)})).run()
    assert session.rounds[0].seeds == (session.seed, "b1")


@pytest.mark.parametrize(("top", "judged"), [(1, ["best", "second"]), (3, ["best", "second", "third"]), (None, [])])
async def test_judging_the_bank_goes_past_entries_that_fail_here(monkeypatch, top, judged):
    names = ["best", "second", "third", "fourth"]
    for place, name in enumerate(names):
        add_entry(name, None, *["verdict: wrong"] * (name == "best"))
        with (user_bank() / "twice/cpu" / name / "entry.toml").open("a") as facts:
            facts.write(f"speedup = {9 - place}\n")
    monkeypatch.setattr(rejudge_bank, "Services", Doubles)
    loaded = load_problem(str(user_bank() / "twice/problem.py"))
    [findings] = await rejudge_bank.judge_bank([loaded], "cpu", top, False, print, {})
    assert [finding.entry for finding in findings] == (judged or sorted(names))


async def test_rounds_from_the_environment_bound_a_replay_too(new, monkeypatch):
    add_entry("port")
    add_entry("better", "port")
    monkeypatch.setenv("KERNELTUI_ROUNDS", "1")
    assert len((await (await new(models=(), rounds=None)).run()).branches) == 1


@pytest.mark.parametrize(
    ("found", "asked", "flags"),
    [
        ("backward = true", {}, "--backward"),
        ("backward = true", {"frozen": True}, "--backward --no-frozen"),
        ("", {"backward": True}, "--no-backward"),
        ("frozen = true\nranges = { size = [1, 64] }", {}, "--frozen --range size=1..64"),
    ],
)
async def test_with_no_model_the_flags_that_find_other_entries_are_named(new, found, asked, flags):
    add_entry("port")
    (user_bank() / "twice/cpu/port/entry.toml").write_text(f'title = "port"\n{found}\n')
    with pytest.raises(InputError, match=f"It has some that you get with {flags}\\. Name"):
        await new(models=(), **asked)
