import asyncio
import re

import msgspec
import pytest

from kerneltui.build.builder import Builder, can_build
from kerneltui.llm.parsing.replies import parse_candidate
from kerneltui.records.problem import OperatorTime, TensorInfo
from kerneltui.search.prompts import menu
from kerneltui.search.prompts.prompting import SHIPPED
from tests.search.kit import CPU, H100, MATMUL, Doubles

A100 = msgspec.structs.replace(H100, arch="sm_80")


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "cuda"])
async def test_the_example_in_the_prompt_builds(new, endpoint, device):
    if not can_build(device.target):
        pytest.skip("no compiler for this target")
    await (await new(rounds=1, ideas=1, doubles=Doubles(device), target=device.target, new={"remote": True})).run()
    system = endpoint.requests[0].body["messages"][0]["content"]
    assert ("<kt/v1/core.cuh>" in system) == (device is H100)
    example = parse_candidate(system[system.index("# The form of a kernel") :])
    assert (await Builder(device).build(example)).failure is None
    assert not re.search(r"\n\n\n\w|{{|{%", system.replace(example.model.strip(), "").partition("# The hardware")[2])


async def test_the_prompt_gives_each_operators_time_and_the_rates_on_the_chip(new, endpoint, monkeypatch):
    doubles, operators = Doubles(H100), (OperatorTime("mm", "[8, 4] [4, 2]", 3, 0.25), OperatorTime("sin", "", 1, 0.1))
    measured = msgspec.structs.replace(
        MATMUL, operators=operators, launch_ms=0.00214, l2_bytes_per_s=5.5e12, shared_bytes_per_s=3e13
    )
    monkeypatch.setattr(doubles, "start", lambda: asyncio.sleep(0, measured))
    await (await new(rounds=1, ideas=1, doubles=doubles, target="cuda", new={"remote": True})).run()
    system = endpoint.requests[0].body["messages"][0]["content"]
    assert "\n| mm | [8, 4] [4, 2] | 3 | 0.25 |\n| sin |" in system and "read L2 at 5.5 TB/s" in system
    assert "nothing takes 2.1 µs" in system

    assert "kt::gemm<" in system
    assert "Python numbers" not in system and "16-bit integers" not in system and "log1p" not in system


async def test_the_prompt_tells_of_scalars_and_small_integers_where_there_are_any(new, endpoint, monkeypatch):
    doubles, inputs = Doubles(), (TensorInfo("codes", "uint8", (8,)), TensorInfo("scale", "0.5"))
    monkeypatch.setattr(doubles, "start", lambda: asyncio.sleep(0, msgspec.structs.replace(MATMUL, inputs=inputs)))
    await (await new(rounds=1, ideas=1, doubles=doubles)).run()
    system = endpoint.requests[0].body["messages"][0]["content"]
    assert "Python numbers among the inputs get other values" in system and "their type's whole range" in system


@pytest.mark.parametrize("operator", ["mm", "scaled_dot_product_attention", "cross_entropy"])
async def test_the_prompt_tells_of_masked_rows_and_labels_where_there_are_any(new, endpoint, monkeypatch, operator):
    doubles, measured = Doubles(), msgspec.structs.replace(MATMUL, operators=(OperatorTime(operator, "", 1, 0.1),))
    monkeypatch.setattr(doubles, "start", lambda: asyncio.sleep(0, measured))
    await (await new(rounds=1, ideas=1, tune=5, doubles=doubles)).run()
    system = endpoint.requests[0].body["messages"][0]["content"]
    assert ("all masked gives zeros" in system) == ("attention" in operator)
    assert ("ignore_index" in system) == ("entropy" in operator)
    assert "5 settings a round" in system and "head start" not in system  # on the CPU all of the call counts


def test_the_menu_changes_and_fits_the_hardware():
    techniques = menu.parse_menu((SHIPPED / "menu.toml").read_text())

    def drawn(baseline, key):
        return " ".join(
            technique.text for technique in menu.draw(techniques, baseline, {"products", "dense products"}, key)
        )

    assert len({drawn(MATMUL, str(key)) for key in range(10)}) == 10
    assert all("wgmma" in drawn(MATMUL, key) and "three products" in drawn(MATMUL, key) for key in "abc")
    older = msgspec.structs.replace(MATMUL, device=A100)
    assert not any(re.search("wgmma|TMA|cluster of", drawn(older, str(key))) for key in range(20))
