"""The kernels that try the header library, by the name of their case."""

from pathlib import Path
from typing import NamedTuple

TYPES = {"float16": "half", "bfloat16": "__nv_bfloat16", "float32": "float"}


class Form(NamedTuple):
    dtype: str
    out: str | None
    a: str
    b: str
    width: int
    cluster: int
    epilogue: str | None


# Between them: every layout, width and cluster, and each way of holding a finished tile.
FORMS = {
    "gemm-" + "-".join(map(str, form)): form
    for form in [
        Form("float16", "float16", "mk", "kn", 256, 2, None),
        Form("bfloat16", "bfloat16", "mk", "nk", 256, 2, "Pairs"),
        Form("float16", "float16", "km", "nk", 192, 2, "Pairs"),
        Form("bfloat16", "bfloat16", "km", "kn", 192, 2, None),
        Form("float16", "float32", "mk", "nk", 256, 1, "Pairs"),
        Form("bfloat16", "float32", "mk", "kn", 64, 2, None),
        Form("bfloat16", "bfloat16", "km", "kn", 128, 1, "Both"),
        Form("float16", None, "mk", "nk", 128, 2, "Tiles"),
    ]
}


def _source(name, **macros):
    defines = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return defines + Path(__file__).with_name(f"{name}.cu").read_text()


def _gemm(form):
    return _source(
        "gemm",
        IN=TYPES[form.dtype],
        OUT=f"({TYPES[form.out]}*)c" if form.out else "nullptr",
        LAYOUT_A=form.a,
        LAYOUT_B=form.b,
        WIDTH=form.width,
        BLOCKS=form.cluster,
        EPILOGUE=f"{form.epilogue}{{bias, tally, m}}" if form.epilogue else "kt::NoEpilogue{}",
    )


SOURCES = {
    "warps": _source("warps"),
    "copies": _source("copies"),
    **{f"wgmma-{dtype}": _source("wgmma", IN=TYPES[dtype]) for dtype in ("float16", "bfloat16")},
    **{name: _gemm(form) for name, form in FORMS.items()},
}
