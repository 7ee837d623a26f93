"""`suite` and `optimize` from the command line, on doubles for the judge, the profile and the end-to-end check."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from kerneltui import paths
from kerneltui.cli import cli
from kerneltui.records.end_to_end import BlockOutcome, EndToEnd
from kerneltui.records.errors import InputError
from kerneltui.workload.blocks import Profile
from tests.search.kit import PROBLEM, Doubles, code, ideas
from tests.suite.kit import Devices, block, nested, write_problems

SMALL = ["--name", "s", "--target", "cpu", "--rounds", "1", "--ideas", "1", "--branches", "1"]
WORKLOAD = "import helper\n\ndef get_model(): ...\n\ndef run(model): ...\n"


def kerneltui(*arguments, status=0):
    result = CliRunner().invoke(cli, list(arguments), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def shown():
    return json.loads(kerneltui("show", "s", "--json"))


@pytest.fixture(autouse=True)
def devices(monkeypatch, endpoint):
    monkeypatch.setattr("kerneltui.suite.engine.Services", Devices)
    monkeypatch.setattr("kerneltui.cli.doctor.quick.quick_check", lambda target, language: [])
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    monkeypatch.setenv("KERNELTUI_MODEL", "test-model")


@pytest.fixture
def profiles(monkeypatch):
    """The workloads that were profiled."""
    seen = []

    async def profile(workload, out, target, card, *wanted):
        seen.append(sorted(path.name for path in workload.path.parent.glob("*.py")))
        for name in ("model", "head", "layer"):
            (out / name).mkdir()
            (out / name / "problem.py").write_text(f"{PROBLEM}\ndata, name = 'recorded.pt', {name!r}\n")
            (out / name / "recorded.pt").write_text("the user's tensors")
        uncheckable = "it returns no tensor" * ("# uncheckable" in workload.path.read_text())
        shares = ("model", [""], 1.0), ("head", ["head"], 0.1), ("layer", ["layers.0", "layers.1"], 0.8)
        return Profile(
            5.0, nested(*(block(*one, problem=str(out / one[0] / "problem.py")) for one in shares)), uncheckable
        )

    async def check(workload, sessions, target, frozen, card):
        blocks = tuple(BlockOutcome(path.stem, "b1") for path in sessions)
        return EndToEnd("correct", "", 2.0, 5.0, 2.5, "torch.compile", 4.0, 2.0, blocks=blocks)

    monkeypatch.setattr("kerneltui.suite.recorded.profile", profile)
    monkeypatch.setattr("kerneltui.suite.engine.check_end_to_end", check)
    Path("work.py").write_text(WORKLOAD)
    Path("helper.py").touch()
    return seen


def test_a_folder_is_scored_and_its_refused_problems_are_misses(monkeypatch):
    async def start(self, real=Doubles.start):
        if self.spec.problem.name == "3_state":
            raise InputError("it keeps state from call to call")
        return await real(self)

    monkeypatch.setattr(Doubles, "start", start)
    (folder := Path("level")).mkdir()
    write_problems(["10_b", "2_a", "3_state"], folder)
    (folder / "4_broken.py").write_text("class Model(")
    (folder / "shared.py").write_text("")
    (folder / "2_a.py").write_text(f"import shared\n{PROBLEM}")
    assert "2 of 4 correct" in kerneltui("suite", "level", "level/10_b.py", *SMALL)

    suite = shown()
    assert (suite["kind"], suite["state"], suite["end_to_end"]) == ("suite", "done", None)
    assert suite["sessions"] == ["s.2_a", "s.3_state", "s.10_b"]
    assert [member["state"] for member in suite["members"]] == ["done", "refused", "refused", "done"]
    speedups = [json.loads(kerneltui("show", name, "--json"))["best_speedup"] for name in ("s.2_a", "s.10_b")]
    geomean = (speedups[0] * speedups[1]) ** 0.5
    assert suite["score"] == {"problems": 4, "correct": 2, "fast_1": 0.5, "geomean": pytest.approx(geomean)}
    assert suite["score_strongest"]["geomean"] == pytest.approx(0.8 * geomean)
    assert [suite["fast_p"][p] for p in ("0", "1", "1.5", "2")] == [0.5, 0.5, 0.25, 0]
    assert (
        suite["fast_p_strongest"]["1.5"] == 0 and suite["fast_p_strongest"]["1"] == suite["score_strongest"]["fast_1"]
    )
    spent = [member["usage"]["output_tokens"] for member in suite["members"]]
    assert sum(spent) == suite["usage"]["output_tokens"] and [bool(tokens) for tokens in spent] == [1, 0, 0, 1]
    assert re.search(r"against eager +50% +50% +50% +50% +25% +0%", kerneltui("show", "s"))
    assert "suite: 4 problems" in kerneltui("list")
    assert "Did you mean 10_b" in kerneltui("steer", "s", "skip", "10b", status=2)
    assert "s is a suite" in kerneltui("steer", "s", "prune", "b1", status=2)
    assert "a suite named s exists" in kerneltui("run", "softmax", "--name", "s", status=2)


def test_a_suite_is_plotted_beside_its_control(author):
    problems = write_problems("ab")
    for name, speed, flags in (("s", 3, ["--fresh"]), ("c", 2, ["--strategy", "best-of-n"])):
        author.write = lambda prompt, speed=speed: code(f"speed: {speed}")
        author.ideas = lambda prompt: ideas("one design")
        kerneltui("suite", *problems, *SMALL, "--name", name, *flags, "--branches", "2", "--rounds", "1")
    plotted = json.loads(kerneltui("plot", "s", "c", "--json", "--out", "p.svg"))
    assert [(one["strategy"], one["speedup"]) for one in plotted["curves"]] == [
        ("search", pytest.approx(2.4)),
        ("best-of-n", pytest.approx(1.6)),
    ]
    assert plotted["against"] == "strongest" and plotted["equal_tokens"][0]["ratio"] == pytest.approx(1.5)
    assert len(ElementTree.parse("p.svg").findall(".//{*}polyline")) == 4
    assert "s.a is 1.50× as fast as c.a" in kerneltui("plot", "s.a", "c.a", "--against", "eager")
    assert "--force" in kerneltui("plot", "s", "--out", "p.svg", status=2)
    assert ".svg" in kerneltui("plot", "s", "--out", "p.png", status=2)


def test_a_suite_that_cannot_be_made_leaves_nothing(profiles):
    assert "missing.py is neither" in kerneltui("suite", *write_problems("a"), "missing.py", *SMALL, status=2)
    assert "overlaps" in kerneltui("optimize", "work.py", "--block", "model", "--block", "head", *SMALL, status=2)
    assert not [path for path in paths.home().rglob("*") if path.is_file()]


def test_optimize_spends_nothing_on_a_workload_that_cannot_be_checked(profiles):
    Path("work.py").write_text(f"{WORKLOAD}# uncheckable\n")
    assert "no patch could be checked in this workload: it returns no tensor" in kerneltui(
        "optimize", "work.py", *SMALL, status=2
    )
    assert not [*paths.home().glob("s.*"), *paths.home().glob("recorded/*")]


def test_optimize_leads_with_the_measured_gain_and_travels_without_tensors(profiles, tmp_path, monkeypatch):
    (paths.home() / "recorded" / "0123456789abcdef").mkdir(parents=True)  # what a killed profile left
    assert "--stage write" in kerneltui("optimize", "work.py", *SMALL, "--stage", "judge")
    [recorded] = (paths.home() / "recorded").iterdir()
    assert sorted(path.name for path in recorded.iterdir()) == ["head", "layer"]
    assert not recorded.stat().st_mode & 0o077

    (elsewhere := tmp_path / "elsewhere").mkdir()
    for file in paths.home().glob("s.*"):
        assert b"user's tensors" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()
        shutil.copy(file, elsewhere)
    monkeypatch.setenv("KERNELTUI_HOME", str(elsewhere))
    for command in ("resume", "rejudge"):
        said = kerneltui(command, "s", status=2)
        assert "someone else's suite" in said and "def get_model" in said and len(profiles) == 1

    said = kerneltui("resume", "s", "--trust")
    assert said.index("s.layer: round 0") < said.index("s.head: round 0")  # the larger gain goes first
    assert profiles[1:] == [["helper.py", "work.py"]] and len(list(elsewhere.rglob("recorded.pt"))) == 2
    assert kerneltui("show", "s").splitlines()[1].startswith("end to end: 2.00× the strongest PyTorch (torch.compile)")
    expected = {"verdict": "correct", "time_ms": 2.0, "reference_ms": 5.0, "speedup": 2.5, "speedup_strongest": 2.0}
    assert expected.items() <= shown()["end_to_end"].items()

    kerneltui("steer", "s.layer", "prune", "b1")
    assert not shown()["end_to_end"]["current"]
