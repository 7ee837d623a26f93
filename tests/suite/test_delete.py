import shutil

import pytest
from msgspec.structs import replace

from kerneltui import paths
from kerneltui.control.create import create_session
from kerneltui.records.errors import InputError
from kerneltui.store.lock import engine_lock
from kerneltui.store.suites import read_suite
from kerneltui.suite.delete import delete_suite, what_goes_with
from kerneltui.suite.recorded import recorded_folder
from tests.suite.kit import Run, asked


def files():
    return sorted(str(path.relative_to(paths.home())) for path in paths.home().rglob("*") if path.is_file())


@pytest.fixture
async def path(endpoint):
    path = (await Run.of("ab", endpoint.url)).path
    (folder := recorded_folder((await read_suite(path)).id) / "a").mkdir(parents=True)
    (folder / "recorded.pt").write_text("the user's tensors")
    return path


async def test_nothing_is_deleted_while_any_of_it_runs_and_then_nothing_is_left(path):
    before = files()
    for running in (path, path.with_name("s.b.ktui")):
        with engine_lock(running), pytest.raises(InputError, match=f"{running.stem} is running"):
            await delete_suite(path)
    assert files() == before and "2 sessions" in await what_goes_with(path)
    await delete_suite(path)
    assert not files()


async def test_what_is_not_its_alone_stays(path, endpoint):
    path.with_name("s.b.ktui").unlink()
    await create_session(replace(asked(endpoint.url), problem="b.py", name="s.b"))
    before = files()
    for name, said in (("copy", "copy s has the same sessions"), ("torn", "cannot be read")):
        other = path.with_stem(name)
        shutil.copy(path, other) if name == "copy" else other.write_text("no suite")
        assert said in await what_goes_with(other)
        await delete_suite(other)
        assert files() == before
    await delete_suite(path)
    assert [name for name in files() if not name.startswith("private")] == ["s.b.ktui"]
