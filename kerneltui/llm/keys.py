"""Keeps keys out of all text that comes back from a model, since that text is recorded."""

import os
import re

from kerneltui.records.models import ModelSpec

HIDDEN = "[key]"
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# Servers quote a refused key with its middle starred out.
_KEY_SHAPED = re.compile(r"\b(sk-[\w*.-]{8,}[\w*]|AIza[\w-]{20,})|[\w-]+\*{4,}[\w-]+")


def secrets(spec: ModelSpec | None = None) -> list[str]:
    """The keys in the environment, longest first. Short values are placeholders such as "none", and code has those."""
    found = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    found = {value for value in found if len(value) >= 12}
    if spec and len(own := os.environ.get(spec.key_env, "").strip()) >= 8:
        found.add(own)
    return sorted(found, key=len, reverse=True)


def hide(text: str, keys: list[str], growing: bool = False) -> str:
    """Replace each key. Text that is still growing also loses a tail that may turn out to be the start of one."""
    for key in keys:
        text = text.replace(key, HIDDEN)
    if growing:
        tails = (size for key in keys for size in range(4, len(key)) if text.endswith(key[:size]))
        text = text[: len(text) - max(tails, default=0)]
    return text


def scrub(text: str, spec: ModelSpec | None = None) -> str:
    return hide(text, secrets(spec))


def scrub_error(text: str, spec: ModelSpec) -> str:
    """Someone else's error as one short line, with nothing in it that is or looks like a key."""
    line = " ".join(_KEY_SHAPED.sub(HIDDEN, scrub(text, spec)[:2000]).split())
    line = "".join(char for char in line if char.isprintable())
    return line if len(line) <= 400 else f"{line[:400]}…"
