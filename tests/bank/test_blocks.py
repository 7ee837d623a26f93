"""By what the bank knows a block of a model."""

import shutil

import pytest

from kerneltui import paths
from kerneltui.bank.add import add_to_bank
from kerneltui.bank.blocks import DESCRIPTION_FILE
from kerneltui.bank.entries import folders_of, read_bank
from kerneltui.control.create import NewSearch, create_session
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from tests.export.kit import start_search

GATED = paths.shipped("workloads") / "tiny_mlp" / "gated_block"
CONFIG = "('config', ('object', 'library:Config', (('dtype', None), ('heads', 12)))), ('out_features', 32)"


def changed(problem, old, new):
    """In its code, its description and their names."""
    texts = [problem.name, problem.source, *(text for pair in problem.files.items() for text in pair)]
    assert any(old in text for text in texts)
    name, source, file, description = (text.replace(old, new) for text in texts)
    return Problem(name, source, {file: description})


def stored_in(folder):
    source = (folder / "problem.py").read_text()
    file = source.partition(" import DESCRIPTION")[0].split()[-1]
    return Problem(folder.name, source, {f"{file}.py": (folder / DESCRIPTION_FILE).read_text()})


@pytest.fixture
def layer(tmp_path, monkeypatch):
    """A block of a library's class. The shipped workloads are a folder of the test's own."""
    shipped = paths.shipped
    monkeypatch.setattr(paths, "shipped", lambda name: tmp_path / name if name == "workloads" else shipped(name))
    problem = changed(changed(stored_in(GATED), "\nimport tiny_mlp\n", ""), "tiny_mlp", "library")
    return changed(problem, "('out_features', 32)", CONFIG)


async def add(problem, folder, to):
    search = await start_search(folder, source=problem.source, files=problem.files)
    async with search.file:
        await search.add()
        return await add_to_bank(search.file, await search.file.load(), to)


@pytest.mark.parametrize("to", ["workloads/mine", None])
async def test_a_librarys_block_is_known_by_its_structure_and_inputs(layer, tmp_path, to):
    (entry,) = await add(layer, tmp_path, to and tmp_path / to)
    digest = layer.files["block_gated_block.py"].partition("GatedBlock', '")[2][:12]
    for old, new in [
        ("gated_block", "gated_block_2"),
        (digest, "0" * 12),  # another version of the library
        ("library", "library.moved"),
        ("('dtype', None)", "('dtype', ('dtype', 'float32')), ('model_type', 'gated')"),
        ("'4.scale'", "'5.scale'"),
    ]:
        assert list(read_bank(changed(layer, old, new), "cpu").entries) == [entry.name], new
    for old, new in [
        ("('heads', 12)", "('heads', 6)"),
        ("((32,), (1,), 'float32'", "((32,), (1,), 'float16'"),
        ("('bias', None)", "('bias', ('tensor', 0))"),
        ("('up', ", "('side', "),
        ("GatedBlock", "OtherBlock"),
        ("'forward'", "'decode'"),
        ("('dict', ()))),\n", "('dict', (('causal', True),)))),\n"),
        ("(4, 16)", "(4, 32)"),
        ("torch.float32", "torch.float16"),
    ]:
        assert not folders_of(changed(layer, old, new)), new


async def test_two_blocks_of_one_name_get_a_folder_each(layer, tmp_path):
    other, to = changed(layer, "('heads', 12)", "('heads', 6)"), tmp_path / "workloads/mine"
    (first,), (second,) = await add(layer, tmp_path, to), await add(other, tmp_path, to)
    assert folders_of(layer) == [first.parents[1]] != folders_of(other) == [second.parents[1]]
    assert await add(changed(other, "gated_block", "gated_block_2"), tmp_path, to) == []


def test_the_users_own_class_must_have_the_same_code_in_any_file():
    gated = stored_in(GATED)
    assert folders_of(changed(gated, "tiny_mlp", "work")) == [GATED]
    assert not folders_of(changed(gated, "GatedBlock', '", "GatedBlock', '0"))


@pytest.mark.parametrize("text", ["", "DESCRIPTION = 1", "DESCRIPTION = open('x')", "(" * 500])
def test_a_damaged_description_hides_only_its_own_folder(text):
    shutil.copytree(GATED, folder := paths.home() / "bank/gated_block")
    (folder / DESCRIPTION_FILE).write_text(text)
    assert folders_of(stored_in(GATED)) == [GATED]


def test_every_shipped_block_finds_its_own_entries():
    for folder in {path.parents[2] for path in paths.shipped("workloads").glob("*/*/*/*/entry.toml")}:
        assert folders_of(stored_in(folder)) == [folder]


async def test_a_search_from_a_block_without_its_tensors_says_how_to_get_them(layer, tmp_path):
    async with (await start_search(tmp_path, source=layer.source, files=layer.files)).file as file:
        with pytest.raises(InputError, match="kerneltui optimize WORKLOAD --block"):
            await create_session(NewSearch(origin=file.path))
