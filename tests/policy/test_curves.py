import random
from xml.etree import ElementTree

from kerneltui.export.plot import as_svg, as_text, fast_p_plot, tokens_plot
from kerneltui.policy.curves import Curve, Step, at_equal_tokens, mean_curve, session_curve
from kerneltui.records import events as ev
from kerneltui.records.config import SearchConfig
from kerneltui.records.fold import fold
from kerneltui.records.models import Usage
from kerneltui.records.problem import Problem
from tests.search.kit import correct


def session(speeds, *more, **config):
    """Each attempt costs 100 tokens, and the last one asked for is the first to be answered."""
    events = [ev.SessionCreated(Problem("p", ""), SearchConfig("cpu", **config)), ev.RoundStarted(0)]
    events.append(ev.IdeaAdded("i1", 0, "idea", "model"))
    for n in range(len(speeds)):
        events += [ev.BranchAdded(f"b{n}", 0, "i1", "m"), ev.Asked(f"r{n}", "write", 0, "m", "", "", f"b{n}")]
    for n, speed in reversed(list(enumerate(speeds))):
        events += [ev.Answered(f"r{n}", "", Usage(60, 0, 40)), ev.BranchJudged(f"b{n}", correct(speed))]
    return fold(ev.RecordedEvent(number, 0.0, event) for number, event in enumerate([*events, *more]))


def test_a_branch_costs_the_requests_up_to_its_own_and_a_tuning_its_whole_round():
    tuning = ev.BranchAdded("t", 0, "i1", "tuner", "b0", "tune"), ev.BranchJudged("t", correct(8))
    curve = session_curve(session([2, 1, 4, 16, 1], *tuning, ev.Pruned("b3")), strongest=False)
    assert curve == Curve((Step(100, 2, "b0"), Step(300, 4, "b2"), Step(500, 8, "t")), 500)
    assert [curve.at(tokens) for tokens in (99, 100, 499)] == [None, 2, 4]


def test_the_longer_search_is_cut_at_the_tokens_of_the_shorter():
    [pair] = at_equal_tokens({"p": session([2, 4, 8])}, {"p": session([1, 2]), "q": session([1])}, strongest=False)
    assert (pair.tokens, pair.ratio) == (200, 2)
    assert not at_equal_tokens({"p": session([2])}, {"p": session([2], frozen=True)}, strongest=False)


def test_a_suite_s_curve_is_the_mean_of_the_problems_that_get_a_kernel():
    curves = [Curve((Step(10, 1), Step(50, 4)), 60), Curve((Step(20, 4),), 30), Curve((), 100)]
    mean = mean_curve(curves)
    assert [(step.tokens, round(step.speedup, 9)) for step in mean.steps] == [(30, 1), (60, 2), (130, 4)]
    assert mean.tokens == 190


def test_any_curves_fit_the_terminal_and_names_stay_text():
    dice = random.Random(3)
    for _ in range(60):
        end, scale = dice.choice([0, 7, 10**5, 10**9]), dice.choice([1e-3, 1, 1.0001, 50, 1e4])
        speeds = sorted(scale ** dice.random() for _ in range(dice.randrange(4)))
        steps = tuple(map(Step, sorted(dice.randint(0, end) for _ in speeds), speeds))
        plots = [tokens_plot({"<a&b>": Curve(steps, end)}, "eager"), fast_p_plot({"s": [0.0, *speeds]})]
        for plot in plots:
            lines = as_text(plot, 80)
            assert max(map(len, lines)) <= 80 and ("●" in "".join(lines[:-1])) == bool(plot.series[0].steps)
    assert "<a&b>" in "".join(ElementTree.fromstring(as_svg(plots)).itertext())
