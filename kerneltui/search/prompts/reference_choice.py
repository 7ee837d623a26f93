"""Which exact references a prompt gets. Each is a file in references/, chosen by the words of the idea and code."""

import re
from collections.abc import Set

from kerneltui.records.base import Record


class Reference(Record):
    words: str  # a pattern that an idea or a kernel has if it uses the thing
    arch: tuple[int, int] = (0, 9999)  # the first and last sm number that have it
    brings: tuple[str, ...] = ()  # later references that it is not used without
    needs: str = ""  # a trait of the problems that it is of any use for


# In the order in which they are shown. The likeliest come first, so that more prompts begin alike and are cached.
REFERENCES = {
    "convolution": Reference("", needs="convolution"),
    "wgmma": Reference(r"gmma|m64n\d|warp.?group.{0,20}(mma|product|multipl|tensor)", (90, 90), ("tma",)),
    "tma": Reference(r"\btma|_tma|tensor.?map|bulk.tensor|multicast", (90, 9999), ("bulk",)),
    "bulk": Reference(r"bulk", (90, 9999), ("mbarrier",)),
    "mbarrier": Reference(r"mbar|expect.tx|warp.speciali|producer", (80, 9999)),
    "mma": Reference(r"(?<![a-z])h?mma(?!_async)|m16n8|(ld|st|mov)matrix", (80, 9999), ("cp_async",)),
    "cp_async": Reference(r"cp.async(?!.bulk)|ldgsts|double.buffer", (80, 9999)),
    "clusters": Reference(r"cluster|multicast|dsmem|distributed shared|\bmapa\b|(cta|block).pair", (90, 9999)),
    "dependent_launch": Reference(r"griddep|dependent.launch|programmatic|\bpdl\b", (90, 9999)),
    "approximations": Reference(r"\.approx|tanh|gelu|silu|sigmoid|softmax|\bexp?2", (75, 9999)),
    "cache_hints": Reference(r"evict|no.allocate|cache.(hint|polic)|l2.prefetch|streaming.(load|store)", (80, 9999)),
}
_PRODUCTS = ("wgmma", "mma")
_TENSOR_CORES = re.compile(r"tensor.?core", re.I)


def for_ideas(sm: int, traits: Set[str]) -> list[str]:
    """A plan needs the layouts that limit a design, and no instruction's form."""
    return _usable({"convolution", *["wgmma"] * ("dense products" in traits)}, sm, traits)


def for_code(sm: int, traits: Set[str], text: str, planned: bool) -> list[str]:
    """`text` is the idea and all the code that is shown. An idea that is not `planned` leaves every way open.

    A missing reference costs a wrong kernel and a spare one only its tokens, so doubt decides for it.
    """
    names = {name for name, reference in REFERENCES.items() if re.search(reference.words, text, re.I)}
    if not planned:
        names |= {name for name in REFERENCES if "products" in traits or name not in _PRODUCTS}
    if not _usable(names & set(_PRODUCTS), sm, traits) and ("dense products" in traits or _TENSOR_CORES.search(text)):
        names |= set(_PRODUCTS)
    for name, reference in REFERENCES.items():
        names |= set(reference.brings if _usable(names & {name}, sm, traits) else ())
    return _usable(names, sm, traits)


def _usable(names: Set[str], sm: int, traits: Set[str]) -> list[str]:
    return [
        name
        for name, reference in REFERENCES.items()
        if name in names and reference.arch[0] <= sm <= reference.arch[1] and reference.needs in ("", *traits)
    ]
