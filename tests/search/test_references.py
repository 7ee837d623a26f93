import re
import shutil
import subprocess
from pathlib import Path

import jinja2
import msgspec
import pytest

from kerneltui.records.problem import Problem, TensorInfo
from kerneltui.search.prompts import menu
from kerneltui.search.prompts.prompting import SHIPPED
from kerneltui.search.prompts.reference_choice import REFERENCES, for_code
from tests.search.kit import H100, KERNEL, MATMUL, Doubles, code, idea_of, ideas

DENSE, THIN, NONE = {"products", "dense products"}, {"products", "thin products"}, {"no products"}
PIPELINE = "tma bulk mbarrier"


@pytest.mark.parametrize(
    ("sm", "traits", "text", "names"),
    [
        (90, NONE, "one block a row, with a comma", ""),
        (90, NONE, "split the row over a cluster", "clusters"),
        (90, THIN, "stream the weights once", ""),
        (90, THIN, "pad the rows for tensor cores", f"wgmma {PIPELINE} mma cp_async"),
        (90, DENSE, "fuse the epilogue", f"wgmma {PIPELINE} mma cp_async"),
        (90, DENSE, 'asm("wgmma.mma_async.sync");', f"wgmma {PIPELINE}"),
        (90, DENSE, "replace mma.sync by warpgroup MMA", f"wgmma {PIPELINE} mma cp_async"),
        (90, NONE, "no product was counted, but wgmma would do", f"wgmma {PIPELINE}"),
        (90, DENSE | {"convolution"}, "mma.sync, then PDL", "convolution mma cp_async dependent_launch"),
        (90, NONE, "GELU by tanh.approx, with evict_first loads", "approximations cache_hints"),
        (80, DENSE, "wgmma fed by TMA", "mma cp_async"),
        (0, DENSE, "tensor cores", ""),
    ],
)
def test_references_follow_the_idea_and_the_card(sm, traits, text, names):
    assert for_code(sm, traits, text, planned=True) == names.split()


def test_an_idea_without_a_plan_gets_all_that_suit_the_problem():
    assert for_code(90, DENSE | {"convolution"}, "go faster", planned=False) == list(REFERENCES)
    assert not {"wgmma", "mma"} & set(for_code(90, NONE, "go faster", planned=False))


def test_the_menu_names_wgmma_and_convolutions_only_where_they_are_of_use():
    def shown(source, **changes):
        baseline = msgspec.structs.replace(MATMUL, **changes)
        traits = menu.traits(Problem("p", source), baseline)
        drawn = menu.draw(menu.parse_menu((SHIPPED / "menu.toml").read_text()), baseline, traits, "key")
        return set(re.findall("wgmma|convolution", " ".join(technique.text for technique in drawn)))

    assert shown("a @ b  # converts") == {"wgmma"} and shown("a @ b", flops=MATMUL.bytes_moved) == set()
    filters = (TensorInfo("stem.weight", "float32", (8, 3, 7, 7)),)
    assert shown("nn.ConvTranspose3d") == shown("resnet()", weights=filters) == {"wgmma", "convolution"}


async def test_the_seed_s_code_brings_references_and_the_system_prompt_stays(new, author, endpoint):
    titles = iter(["plain", "shorter tail"])
    author.ideas = lambda prompt: ideas(next(titles))
    author.write = lambda prompt: code(idea_of(prompt), kernel=KERNEL + "// griddepcontrol.wait\n")
    await (await new(ideas=1, doubles=Doubles(H100), target="cuda", new={"remote": True})).run()
    assert ["## Programmatic" in prompt for prompt in endpoint.prompts("write")] == [False, True]
    [system] = {request.body["messages"][0]["content"] for request in endpoint.requests}
    assert "dependent launch" in system and "TMA" in system


@pytest.mark.parametrize(("sm", "count"), [(80, 20), (90, 48)])
def test_every_instruction_assembles(sm, count, tmp_path):
    if not (ptxas := shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")):
        pytest.skip("no CUDA toolkit")
    files = (SHIPPED / f"references/{name}.md" for name in for_code(sm, DENSE, "", planned=False))
    text = jinja2.Template("".join(map(Path.read_text, files))).render(sm=sm)
    lines = [line for line in re.findall(r"`([^`]+)`", text) if line.endswith(";") and "..." not in line]
    (source := tmp_path / "all.ptx").write_text(
        f".version 8.1\n.target sm_{sm}{'a' * (sm == 90)}\n.address_size 64\n.entry k() .maxntid 384 {{\n"
        ".reg .b32 a0, a1, a2, a3, b0, b1, dst, src, bar, remote, rank, bytes, count, parity, x, y, z;\n"
        ".reg .f32 d0, d1, d2, d3;\n.reg .b64 global, map, policy;\n.reg .b16 mask;\n.reg .pred p;\n"
        + "\n".join(lines).replace(" n;", " 1;")
        + "\n}\n"
    )
    done = subprocess.run([ptxas, f"-arch=sm_{sm}{'a' * (sm == 90)}", source], capture_output=True, cwd=tmp_path)
    assert done.returncode == 0 and len(lines) >= count, (done.stderr, len(lines))
