"""A timing that another job disturbed must not decide the search once the device is quiet again."""

from msgspec.structs import replace

from kerneltui.policy.history import history
from tests.search.kit import Doubles, code, correct, said


class Busy(Doubles):
    """Some timings read three times too fast, and say that they were disturbed."""

    def __init__(self, is_disturbed):
        super().__init__()
        self.is_disturbed = is_disturbed

    async def judge(self, build, confirm=False):
        verdict = await super().judge(build, confirm)
        if not self.is_disturbed(len(self.judged)):
            return verdict
        misread = correct(verdict.speedup * 3, confirmed=confirm)
        return replace(misread, timing=replace(misread.timing, disturbed="another process used the GPU"))


async def search_on(new, author, doubles):
    """Whichever kernel is judged first is the slower."""
    speeds, judge = {}, doubles.judge

    async def slower_first(build, confirm=False):
        kernel = build.candidate.kernel
        speed = speeds.setdefault(said(kernel, "number"), 2 + len(speeds))
        return await judge(replace(build, candidate=replace(build.candidate, kernel=f"// speed: {speed}\n")), confirm)

    author.write, doubles.judge = lambda prompt: code(f"number: {next(author.numbers)}"), slower_first
    return await (await new(rounds=1, ideas=2, doubles=doubles)).run()


def speeds_of(session):
    return sorted((round(branch.speedup), branch.disturbed) for branch in session.branches.values())


async def test_a_disturbed_best_is_timed_again_and_loses_its_place(new, author):
    session = await search_on(new, author, Busy(lambda count: count <= 2))
    assert speeds_of(session) == [(2, False), (3, False)]
    best = session.branches[session.best]
    assert (round(best.speedup), best.verdict.confirmed) == (3, True)


async def test_a_device_that_stays_busy_costs_no_more_timings(new, author):
    session = await search_on(new, author, doubles := Busy(lambda count: True))
    assert speeds_of(session) == [(6, True), (9, True)]
    assert [confirm for _, confirm in doubles.judged] == [False, True, False, True]


async def test_a_second_disturbed_timing_replaces_nothing(new, author):
    session = await search_on(new, author, doubles := Busy(lambda count: count != 3))
    assert speeds_of(session) == [(3, False), (6, True)]
    assert len(doubles.judged) == 4
    assert sorted("disturbed" in line for line in history(session)) == [False, True]
