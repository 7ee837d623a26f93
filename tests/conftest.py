import os

import pytest
from hypothesis import HealthCheck, settings

from kerneltui.hardware.targets import cuda_lacks

# It would fail a test for drawing its first examples slowly, as it does on a busy machine with cold caches.
settings.register_profile("busy", suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("busy")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, and compile every bank entry")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all") and not any("::" in argument for argument in config.args):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if lacking := cuda_lacks():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=lacking))


@pytest.fixture(scope="session", autouse=True)
def private_machine(tmp_path_factory):
    """All the tests of a run share builds. Without a GPU, tests neither wait for a user's timings nor delay them."""
    with pytest.MonkeyPatch.context() as patch:
        if "KERNELTUI_CACHE" not in os.environ:
            own = tmp_path_factory.getbasetemp()
            of_this_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
            patch.setenv("KERNELTUI_CACHE", str(of_this_run / "shared-cache"))
        if "OMP_NUM_THREADS" not in os.environ:  # beside other tests, more threads would spin at their barriers
            patch.setenv("OMP_NUM_THREADS", "1")
        if cuda_lacks():
            patch.setenv("KERNELTUI_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test sees the user's sessions, settings, keys or endpoint."""
    for name in [name for name in os.environ if name.startswith("KERNELTUI_")]:
        if name not in ("KERNELTUI_CACHE", "KERNELTUI_LOCKS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELTUI_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
