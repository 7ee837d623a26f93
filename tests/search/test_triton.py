"""What language and form a search asks for. Its judge is a double."""

import re

import pytest

from kerneltui.bank.entries import read_bank
from kerneltui.llm.parsing.replies import parse_candidate
from kerneltui.search.prompts import menu
from kerneltui.search.prompts.prompting import SHIPPED
from tests.judge.triton_kit import KERNEL, ONE_FILE, needs_triton
from tests.search.kit import H100, MATMUL, MODEL, Doubles

INLINE = "from torch.utils.cpp_extension import load_inline\nclass ModelNew: ...\n"


def asked(endpoint):
    return [[message["content"] for message in request.body["messages"]] for request in endpoint.requests]


@pytest.fixture(autouse=True)
def as_if_installed(monkeypatch):
    monkeypatch.setattr("kerneltui.build.languages.TRITON.lacks", lambda target: "")


async def test_a_search_in_triton_is_asked_tuned_and_banked_in_triton(new, endpoint, author):
    author.write = lambda prompt: f"```python\n# speed: 2\n{KERNEL}```\n```python\n{MODEL}```"
    search = await new(
        rounds=1,
        ideas=1,
        branches=1,
        tune=4,
        doubles=Doubles(H100),
        language="triton",
        target="cuda",
        new={"remote": True},
    )
    session = await search.run()
    (system, ideas), (_, write) = asked(endpoint)
    assert "writes Triton kernels" in system and parse_candidate(system[system.index("# The form of") :]).in_triton
    assert not re.search(r"nvcc|__global__|// tune|kernel\.cu|#include|{{|{%", system + ideas + write)
    assert [(one.source.triton, one.source.tune) for one in session.branches.values()] == [
        (True, {}),
        (True, {"WARPS": "2"}),
    ]
    (entry,) = read_bank(session.problem, "cuda").entries.values()
    assert entry.facts.task.triton and entry.candidate.in_triton


@pytest.mark.parametrize(
    ("seed", "language", "writes", "form"),
    [
        (ONE_FILE, None, "Triton", "keep that form"),
        (INLINE, None, "CUDA C++", "keep that form"),
        (ONE_FILE, "cuda", "CUDA C++", "So port it"),
        (INLINE, "triton", "Triton", "So port it"),
    ],
    ids=["triton stays", "load_inline stays", "to cuda", "to triton"],
)
async def test_a_seed_stays_in_its_form_unless_asked(new, endpoint, tmp_path, seed, language, writes, form):
    (tmp_path / "mine.py").write_text(seed)
    given = {"remote": True, "seeds": (tmp_path / "mine.py",)}
    await (
        await new(rounds=2, ideas=1, branches=1, doubles=Doubles(H100), language=language, target="cuda", new=given)
    ).run()
    system, task = next(
        pair for pair in asked(endpoint) if "Apply this idea to the seed" in pair[1] and seed in pair[1]
    )
    assert f"writes {writes} kernels" in system and form in task


@needs_triton
@pytest.mark.slow
async def test_the_write_stage_repairs_what_does_not_compile(new, endpoint, author):
    good = KERNEL.replace("def run(x, y, count, cols):", "def twice(x, y, cols, count=1):")
    author.write = lambda prompt: f"```python\n{good.replace('tl.exp', 'tl.nope')}```\n```python\n{MODEL}```"
    author.repair = lambda prompt: f"```python\n{good}```"
    config = {"rounds": 1, "ideas": 1, "language": "triton", "target": "cuda", "new": {"remote": True}}
    search = await new(doubles=Doubles(H100, compiler=False), **config)
    await search.run("judge")
    first, repair = (await search.run("write")).branches.values()
    assert first.verdict.outcome == "build_failed" and "kernel.py:10: e = tl.nope(" in asked(endpoint)[-1][1]
    assert not repair.verdict and repair.build.kernels[0].name == "rows" and repair.build.assembly


def test_the_menu_has_only_what_triton_can_do():
    techniques = menu.parse_menu((SHIPPED / "triton_menu.toml").read_text())
    drawn = " ".join(one.text for one in menu.draw(techniques, MATMUL, {"products", "dense products"}, "a"))
    assert "tf32x3" in drawn and "tensor descriptors" in drawn and not re.search("mbarrier|__sync|ldmatrix", drawn)
