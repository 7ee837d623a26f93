from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from kerneltui.llm.connect import connect
from kerneltui.records.models import ModelSpec
from tests.endpoint import Endpoint


@pytest.fixture(autouse=True)
def steady_prices(monkeypatch):
    """List prices change with the date, and some with the hour. This is noon on 2026-12-31, UTC."""
    monkeypatch.setattr("kerneltui.llm.prices.time", SimpleNamespace(time=lambda: 1_798_718_400.0))


@pytest.fixture
async def serve(monkeypatch):
    """Start an endpoint and connect to it. Give a function, or answers in order, the last of which repeats."""
    monkeypatch.setattr("kerneltui.llm.openai.throttle.FIRST_DELAY", 0.002)
    async with AsyncExitStack() as stack:

        def start(*answers, models=("test-model",), key=None, name="test-model", **settings):
            def in_order(task, prompt):
                return answers[min(len(endpoint.requests), len(answers)) - 1]

            endpoint = stack.enter_context(Endpoint(answers[0] if callable(answers[0]) else in_order, models, key))
            model = connect(ModelSpec(name, name, endpoint.url, **settings))
            stack.push_async_callback(model.close)
            return model, endpoint

        yield start
