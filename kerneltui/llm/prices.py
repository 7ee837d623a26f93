"""What a request costs."""

import math
import re

from msgspec.structs import replace

from kerneltui.records.models import ModelSpec, Prompt, Usage

CHARACTERS_PER_TOKEN = 3.3  # between kernel source and prose
# Nobody hosts these themselves, so an unknown endpoint that offers one is a gateway, and the maker's price is our best.
_CLOSED_MODEL = re.compile(r"gpt-\d|o\d($|-)|claude-|gemini-")


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def estimate_usage(spec: ModelSpec, prompt: Prompt, text: str, thinking: str = "") -> Usage:
    """The usage of a request for which nobody reported any."""
    usage = Usage(
        input_tokens=estimate_tokens(prompt.system + prompt.user),
        output_tokens=estimate_tokens(thinking + text),
        reasoning_tokens=estimate_tokens(thinking),
        estimated=True,
    )
    return priced(spec, usage)


def priced(spec: ModelSpec, usage: Usage) -> Usage:
    """The usage with its cost, unless the endpoint has already named one."""
    return usage if usage.cost_usd is not None else replace(usage, cost_usd=cost(spec, usage))


def cost(spec: ModelSpec, usage: Usage) -> float | None:
    """Dollars at the prices in the model's settings, else at its list prices. None when neither is known."""
    if spec.usd_per_million_input is not None and spec.usd_per_million_output is not None:
        return (
            usage.input_tokens * spec.usd_per_million_input + usage.output_tokens * spec.usd_per_million_output
        ) / 1e6
    name = (spec.model or spec.name).removeprefix("models/")
    closed = _CLOSED_MODEL.match(name)
    if spec.api == "command" or not (closed or spec.base_url.startswith("https://")):
        return None

    import genai_prices  # slow to import

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        cache_read_tokens=min(usage.cached_tokens, usage.input_tokens),
        output_tokens=usage.output_tokens,
    )
    for url in [spec.base_url, None] if closed else [spec.base_url]:
        try:
            return float(genai_prices.calc_price(counts, name, provider_api_url=url).total_price)
        except LookupError:
            continue
    return None
