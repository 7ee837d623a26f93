import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOT_SOURCE = shutil.ignore_patterns(".git", ".venv", "__pycache__", ".*_cache", ".hypothesis", "dist", "screenshots")


@pytest.fixture(autouse=True)
def no_torch_compile(monkeypatch):
    """A short search ends by waiting for that baseline, which no test here is about."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree as a fresh clone would have it, in a folder with an awkward name."""
    return Path(shutil.copytree(ROOT, tmp_path / "my clône", ignore=NOT_SOURCE, symlinks=True))


@pytest.fixture
def call():
    """Runs a command that must succeed, and returns its standard output."""

    def run(*command, **options):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run
