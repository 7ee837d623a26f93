"""What a script sees: JSON, exit statuses and stdin."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from kerneltui import paths
from kerneltui.cli import cli
from kerneltui.cli.common.eval_judge import describe
from kerneltui.control.commands import MAX_TEXT
from kerneltui.records.report import KEEPS_WEIGHTS
from kerneltui.records.verdict import Verdict
from tests.search.kit import MODEL, Doubles, code, correct, idea_of
from tests.store.kit import sql

RUN = ["run", "twice.py", "--target", "cpu", "--rounds", "1", "--ideas", "2", "--branches", "1", "--repairs", "0"]


def said(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(cli, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout if status == 0 else result.output


def printed(*arguments):
    return json.loads(said(*arguments))


@pytest.fixture
def done(author):
    author.write = lambda prompt: code(f"speed: {idea_of(prompt)[-1]}")
    return [json.loads(line) for line in said(*RUN, "--json").splitlines()]


def test_progress_is_json_lines_that_agree_with_show(done):
    shown, kinds = printed("show", "twice", "--json"), [line["event"] for line in done]
    story = [kind for kind in dict.fromkeys(kinds) if kind not in ("rival", "compiled", "note")]
    assert story == ["started", "measured", "round_started", "idea", "judged", "round_finished", "ended"]
    assert {line["session"] for line in done} == {"twice"} and done[0]["time"] <= done[-1]["time"]
    assert {line["id"]: line["speedup"] for line in done if line["event"] == "judged"} == {"b1": 1, "b2": 2}
    assert (done[-1]["best"], done[-1]["stop_cause"], done[-1]["usage"]) == ("b2", "rounds", shown["usage"])

    branch = printed("show", "twice", "--branch", "best", "--json")
    assert branch.items() >= shown["branches"][1].items() and branch["title"] == "idea 2"
    assert branch["files"]["kernel.cpp"].startswith("// speed: 2") and branch["files"]["model.py"] == MODEL
    assert "no branch b9" in said("show", "twice", "--branch", "b9", "--json", status=2)


def test_steer_takes_json_in_any_place(done):
    pruned = printed("steer", "twice", "prune", "b2", "--json")
    assert (pruned["action"], pruned["id"], pruned["best"], pruned["state"]) == ("prune", "b2", "b1", "done")
    assert printed("steer", "twice", "--json", "undo")["best"] == "b2"
    assert printed("steer", "--json", "twice", "hint", "--", "--json")["hints"] == ["--json"]
    assert said("steer", "twice", "promote", "b1").startswith("b1 seeds the next round")


def test_a_search_that_ends_with_no_correct_branch_exits_with_1_and_is_kept(author):
    author.write = lambda prompt: code("verdict: wrong")
    assert "no correct branch" in said(*RUN, status=1)
    assert "round 1 needs ideas" in said("resume", "twice", "--rounds", "2", "--stage", "judge")
    author.write = lambda prompt: code()
    assert "100% of eager" in said("resume", "twice")


def test_a_hint_on_stdin_is_the_same_however_it_was_saved(done):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        said("steer", "twice", "hint", "-", stdin="Use 2×2 tiles\r\nthen prefetch\r\n".encode(encoding))
    assert printed("show", "twice", "--json")["hints"] == ["Use 2×2 tiles\nthen prefetch"] * 4


def test_a_text_past_the_limit_is_refused_and_costs_nothing(done):
    most, limit = "a" * MAX_TEXT, f"{MAX_TEXT:,}"
    said("steer", "twice", "hint", most, "--standing")
    assert limit in said("steer", "twice", "hint", "one more", "--standing", status=2)
    assert limit in said("steer", "twice", "hint", "-", stdin=most + "a", status=2)
    assert "1 MB" in said("steer", "twice", "hint", "-", stdin=most * 50, status=2)
    assert limit in said("steer", "twice", "edit", "i1", "title", "--rationale", most, status=2)
    assert limit in said(*RUN, "--hint", most + "a", status=2)
    assert [path.stem for path in paths.home().glob("*.ktui")] == ["twice"]
    assert not printed("show", "twice", "--json")["hints"]


def test_an_outdated_verdict_shows_as_such_until_it_is_judged_again(done):
    sql(paths.home() / "twice.ktui", "UPDATE events SET body = json_remove(body, '$.verdict.rules')")
    assert "200% (outdated)" in said("list") and "2 branches passed only older checks" in said("show", "twice")
    assert "older, weaker set of checks" in said("show", "twice", "--branch", "b1")
    assert "no branch b9" in said("rejudge", "twice", "--branch", "b9", status=2)
    said("rejudge", "twice", "--branch", "b1")
    shown = printed("show", "twice", "--json")
    assert shown["best_outdated"] and [branch["outdated"] for branch in shown["branches"]] == [False, True]
    said("rejudge", "twice")
    assert "outdated" not in said("show", "twice") and printed("show", "twice", "--json")["state"] == "done"


@pytest.mark.parametrize(("other", "shown"), [(5, True), (2.001, False)])
def test_both_timings_are_shown_when_they_differ_beyond_a_tie(author, monkeypatch, other, shown):
    ranked = msgspec.structs.replace(correct(2).timing, inputs="normal values")
    verdict = correct(2, other_timing=correct(other).timing, keeps_weights=True, confirmed=True)
    verdict = msgspec.structs.replace(verdict, timing=ranked)

    async def judge(self, build, confirm=False):
        return verdict

    monkeypatch.setattr(Doubles, "judge", judge)
    texts = [said(*RUN), said("show", "twice"), said("show", "twice", "--branch", "b1"), describe("mine", verdict)]
    for text in texts:
        assert ("on normal values" in text) == ("the problem's inputs" in text) == ("500%" in text) == shown
        assert "200%" in text and "keeps something made from its weights" in text and "of the limit" not in texts[-1]
    branch = printed("show", "twice", "--branch", "b1", "--json")
    assert (branch["speedup"], branch["inputs"], branch["keeps_weights"]) == (2, "normal values", True)
    assert (branch["other_timing"] or {}).get("speedup") == (5 if shown else None)
    assert KEEPS_WEIGHTS in branch["diagnosis"]


def test_judging_the_whole_bank_prints_why_entries_fail(done, monkeypatch):
    async def judge(self, build, confirm=False):
        return Verdict("wrong", "rows of another scale: " + "far off " * 60 + "at [7]")

    said("bank", "add", "twice")
    monkeypatch.setattr("kerneltui.control.rejudge_bank.Services", Doubles)
    monkeypatch.setattr(Doubles, "judge", judge)
    monkeypatch.delattr(Doubles, "rivals")
    assert said("bank", "judge", "twice.py", "--target", "cpu", "--all", "--no-compile", status=1).count("at [7]") == 2


def test_list_and_show_lead_with_the_strongest(done):
    assert "160% of torch.compile (so far) 200%" in " ".join(said("list").split())
    shown = said("show", "twice")
    assert (
        "the strongest PyTorch so far is torch.compile, 0.8 ms" in shown
        and "160% of torch.compile (so far), 200% of eager" in shown
    )
    assert [line["name"] for line in done if line["event"] == "rival"] == ["torch.compile"]
    assert printed("show", "twice", "--json")["best_speedup_strongest"] == pytest.approx(1.6)


def test_eval_times_the_other_forms_when_asked_and_remembers_them(done, monkeypatch, tmp_path):
    def strongest(*flags):
        return printed("eval", "twice.py", str(entry), "--target", "cpu", "--json", *flags)["strongest"]

    monkeypatch.setenv("KERNELTUI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("kerneltui.cli.common.eval_judge.open_pool", lambda spec, note: Doubles())
    monkeypatch.setattr("kerneltui.cli.common.eval_judge.Builder", lambda device, includes: Doubles())
    [entry] = paths.home().glob("bank/twice/cpu/*")
    asked = [(), ("--strongest",), (), ("--backward",), ("--set", "size=8")]
    assert [strongest(*flags) for flags in asked] == [None, "torch.compile", "torch.compile", None, None]


def test_a_detached_run_prints_its_name_and_goes_on(author, monkeypatch):
    """Its engine is a process of its own, with the real judge."""
    monkeypatch.setattr("kerneltui.cli.steer.STOP_SECONDS", 200)  # on a busy machine, it may still be importing
    assert said(*RUN[:4], "--rounds", "2", "--ideas", "1", "--branches", "1", "--gate", "wait", "--detach") == "twice\n"
    try:
        shown = printed("show", "twice", "--json")
        assert shown["state"] in ("running", "waiting") and shown["eager_ms"] > 0
    finally:
        stopped = printed("steer", "twice", "stop", "--json")
    assert (stopped["state"], stopped["stop_cause"]) == ("stopped", "operator")
