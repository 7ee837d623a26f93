"""What a model sees of a block."""

import json

import pytest

from kerneltui.records.verdict import Check, Mismatch, Verdict
from kerneltui.search.recorded_values import without_values
from tests.search.kit import H100, PROBLEM, Doubles


def wrong(expected, got):
    at = Mismatch(0, (3, 7), expected, got)
    detail = f"error 2.0e-01; worst output 0 at [3, 7]: expected {expected}, got {got}"
    return Verdict("wrong", f"fresh inputs: {detail}", checks=(Check("fresh", "failed", detail=detail, mismatch=at),))


class Wrong(Doubles):
    async def judge(self, build, confirm=False):
        return wrong("0.7310586", "-4.471234e-05")


async def test_a_block_shows_its_library_and_none_of_its_values(new, endpoint, tmp_path):
    (runtime := tmp_path / "layer" / "block_runtime").mkdir(parents=True)
    (runtime / "__init__.py").write_text("PLUMBING = 1\n")
    (runtime.parent / "context.md").write_text("class BertLayer: {{ kept }}\n\naten::addmm 0.4 ms\n")
    (problem := runtime.parent / "problem.py").write_text(f"import block_runtime\n{PROBLEM}")
    session = await (await new(problem, doubles=Wrong(), rounds=1, ideas=1, repairs=1)).run()
    sent = json.dumps([request.body for request in endpoint.requests])
    assert "class BertLayer: {{ kept }}" in sent and "aten::addmm 0.4 ms" in sent
    assert "at [3, 7]: expected a value, got another" in sent
    for secret in ("PLUMBING", "7310586", "471234", str(tmp_path)):
        assert secret not in sent + repr([branch.verdict for branch in session.branches.values()])


@pytest.mark.parametrize("backward", [False, True])
async def test_a_block_is_told_that_the_host_counts(new, endpoint, tmp_path, backward):
    (tmp_path / "layer" / "block_runtime").mkdir(parents=True)
    (tmp_path / "layer" / "block_runtime" / "__init__.py").touch()
    (tmp_path / "layer" / "context.md").write_text("class BertLayer\n")
    (problem := tmp_path / "layer" / "problem.py").write_text(f"import block_runtime\n{PROBLEM}")
    options = {"rounds": 1, "ideas": 1, "target": "cuda", "backward": backward, "new": {"remote": True}}
    await (await new(problem, doubles=Doubles(H100), **options)).run()
    system = endpoint.requests[0].body["messages"][0]["content"]
    assert "timed by the wall clock" in system and f"minus {1 if backward else 0.3} ms" in system
    assert ("Keep scratch space on the instance" in system) != backward  # two forwards may precede their backwards


def test_values_that_point_to_the_fault_stay():
    assert without_values(wrong("12", "nan")).reason.endswith("expected a value, got nan")
    assert without_values(wrong("-inf", "1e+20")).checks[0].mismatch == Mismatch(0, (3, 7), "-inf", "another")


def test_the_judge_quotes_values_in_the_form_that_is_taken_out():
    from kerneltui.judge.worker.accuracy.reasons import where

    reason = where(Mismatch(0, (), "1.25", "-3e-07"), "the gradient of weight")
    assert without_values(Verdict("wrong", reason)).reason.endswith("expected a value, got another")
