import pytest

from kerneltui.llm.prices import cost
from kerneltui.records.models import ModelSpec, Usage

MILLION = Usage(input_tokens=100_000, output_tokens=900_000)
LOCAL = "http://127.0.0.1:9/v1"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.openai.com/v1", "gpt-5"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "models/gemini-2.5-pro"),
        ("https://api.anthropic.com/v1", "claude-sonnet-4-5"),
        ("https://openrouter.ai/api/v1", "openai/gpt-5"),
        ("https://api.deepseek.com", "deepseek-chat"),
        (LOCAL, "gpt-5"),  # a gateway
    ],
)
def test_list_prices_are_known_offline_and_cached_tokens_cost_less(url, name):
    spec = ModelSpec("label", name, url)
    assert 0 < cost(spec, Usage(100_000, 90_000, 900_000)) < cost(spec, MILLION) < 100


@pytest.mark.parametrize(
    "spec",
    [
        ModelSpec("m", "gpt-oss-120b", LOCAL),
        ModelSpec("m", "deepseek-r1", "https://cluster.example/v1"),
        ModelSpec("m", "unheard-of", "https://api.openai.com/v1"),
        ModelSpec("claude-sonnet-4-5", api="command"),
    ],
)
def test_no_price_is_made_up(spec):
    assert cost(spec, MILLION) is None


def test_prices_in_the_settings_win():
    assert cost(ModelSpec("m", "gpt-5", LOCAL, usd_per_million_input=10, usd_per_million_output=0), MILLION) == 1
