import pytest

from kerneltui import paths
from kerneltui.store.lock import engine_lock
from tests.tui import synthetic


@pytest.fixture(autouse=True)
def plain_terminal(private_home, tmp_path, monkeypatch):
    """No test reaches the user's tmux, editor or cache, or depends on which sessions ship."""
    for name in ("TMUX", "NO_COLOR", "VISUAL", "EDITOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KERNELTUI_CACHE", str(tmp_path / "cache"))
    shipped = paths.shipped
    monkeypatch.setattr(paths, "shipped", lambda name: tmp_path / "shipped" if name == "sessions" else shipped(name))


@pytest.fixture(autouse=True)
def lasting_messages(monkeypatch):
    """A message stays until the next, however late a test looks."""
    monkeypatch.setattr("kerneltui.tui.base.MESSAGE_SECONDS", 600.0)


@pytest.fixture
async def past():
    """A finished search of three rounds."""
    return await synthetic.write(paths.home() / "past.ktui")


@pytest.fixture
async def live():
    """A search after two rounds, with the test in the engine's place."""
    search = await synthetic.Search.create(paths.home() / "live.ktui")
    await search.round()
    await search.round()
    async with search.file:
        with engine_lock(search.file.path):
            yield search
