import pytest

from tests.search.conftest import author, endpoint, quick  # noqa: F401


@pytest.fixture(autouse=True)
def quick_suite(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kerneltui.suite.engine.POLL_SECONDS", 0.01)
    monkeypatch.setattr("kerneltui.suite.devices.LEAST_START_SECONDS", 60)  # on a busy machine too, the model is fast
