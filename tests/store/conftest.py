import pytest

from kerneltui import paths
from tests.store.kit import write


@pytest.fixture
async def path():
    return await write(paths.home() / "tiny.ktui")
