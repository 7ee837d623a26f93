"""How a kernel file becomes a library: the command, and what the compiler's output means."""

import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kerneltui.hardware.toolchain import find_cxx, find_nvcc
from kerneltui.records.errors import KerneltuiError
from kerneltui.records.hardware import Device, Target
from kerneltui.records.verdict import KernelInfo

LIBRARY = "kernel.so"
UNIT_FILE: dict[Target, str] = {"cuda": "unit.cu", "cpu": "unit.cpp"}
# The library has its own copy of the CUDA runtime, so only it can say whether a launch failed.
UNIT: dict[Target, str] = {
    "cuda": '#include "kernel.cu"\n'
    'extern "C" const char* kerneltui_last_error() {\n'
    "  cudaError_t status = cudaGetLastError();\n"
    "  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);\n"
    "}\n",
    "cpu": '#include "kernel.cpp"\n',
}
_ERROR = re.compile(r"\b(error|fatal)\b\s*(#[\w-]+)?\s*:|undefined reference", re.I)
_PLACE = re.compile(r"kernel\.(?:cu|cpp)[(:](\d+)")


def find_compiler(target: Target) -> Path:
    if not (cxx := find_cxx()):
        raise KerneltuiError("no C++ compiler was found. Install g++, or name one in CXX")
    if target == "cpu":
        return cxx
    if not (nvcc := find_nvcc()):
        raise KerneltuiError("nvcc was not found. Set CUDA_HOME, or see `kerneltui doctor`")
    return nvcc


def build_arch(device: Device) -> str:
    """From Hopper on, a GPU's own instructions, such as wgmma, need the `a` variant."""
    number = device.arch.removeprefix("sm_").rstrip("af")
    return f"{number}a" if int(number) >= 90 else number


def compile_flags(device: Device, macros: Mapping[str, str], flags: Sequence[str]) -> list[str]:
    """The flags that decide what the library does, with no path in them."""
    standard = (
        [] if any("std=" in flag for flag in flags) else ["-std=c++17" if device.target == "cuda" else "-std=c++20"]
    )
    level = [] if any(re.fullmatch(r"-O\d", flag) for flag in flags) else ["-O3"]
    if device.target == "cuda":
        arch = build_arch(device)
        own = [f"-gencode=arch=compute_{arch},code=sm_{arch}", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic,-s"]
        own.append("--expt-relaxed-constexpr")
    else:
        own = ["-march=native", "-fopenmp", "-fPIC", "-Wl,-Bsymbolic,-s"]
    return ["-shared", *standard, *level, *own, *(f"-D{name}={value}" for name, value in macros.items()), *flags]


def compile_command(compiler: Path, target: Target, flags: Sequence[str], include_dirs: Sequence[str]) -> list[str]:
    """Run in the candidate's folder. It keeps the object file and the assembly there."""
    if target == "cuda":
        # A quarter of a build goes into a device link that nothing needs, and into parsing Bessel functions thrice.
        extra = ["--keep", "-Xptxas=-v", "-nodlink", "-D_GLIBCXX_BITS_SPECFUN_H"]
        if (wheel_libraries := compiler.parent.parent / "lib").is_dir():
            extra.append(f"-L{wheel_libraries}")
    else:
        extra = ["-save-temps=obj", "-fdiagnostics-color=never"]
    includes = [f"-I{Path(folder).expanduser().absolute()}" for folder in include_dirs]
    return [str(compiler), *flags, *extra, *includes, UNIT_FILE[target], "-o", LIBRARY]


def first_errors(log: str, kernel: str = "", most: int = 4) -> str:
    """The first errors of a log, each with its line of the kernel."""
    if refused := re.search(r"Unsupported gpu architecture '(\w+)'|Unknown CUDA arch \(([^)]+)\)", log):
        return f"this nvcc refuses the architecture {refused[1] or refused[2]}. Remove that hard-coded flag"
    source = kernel.splitlines()
    errors = list(dict.fromkeys(line.strip() for line in log.splitlines() if _ERROR.search(line)))
    shown = []
    for error in errors[:most]:
        shown.append(error[:400])
        if (place := _PLACE.search(error)) and 0 < int(place[1]) <= len(source):
            shown.append(f"    {source[int(place[1]) - 1].strip()[:200]}")
    if len(errors) > most:
        shown.append(f"and {len(errors) - most} more")
    return "\n".join(shown) or log.strip()[-600:]


def performance_warnings(log: str) -> tuple[str, ...]:
    found = re.findall(r"Potential Performance Loss: (.*?)(?: in (?:the )?function '.*)?$", log, re.M)
    return tuple(f"ptxas: {text}" for text in dict.fromkeys(found))


def kernel_resources(log: str) -> tuple[KernelInfo, ...]:
    """What `ptxas -v` says of each kernel."""
    kernels = []
    for part in log.split("Compiling entry function '")[1:]:
        counts = [
            re.search(pattern, part) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill st", r"(\d+) bytes smem")
        ]
        registers, spills, shared = (int(count[1]) if count else 0 for count in counts)
        kernels.append(KernelInfo(short_name(_demangle(part.partition("'")[0])), True, registers, spills, shared))
    return tuple(kernels)


def short_name(signature: str) -> str:
    """`void ns::f<4>(float*)` becomes `ns::f<4>`."""
    name = signature.replace("(anonymous namespace)::", "").removeprefix("void ")
    depth = 0
    for place, character in enumerate(name):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return name[:place].strip()[:120]
    return name[:120]


@functools.lru_cache(maxsize=256)
def _demangle(symbol: str) -> str:
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return symbol
    demangle.restype = ctypes.c_void_p
    if not symbol.startswith("_Z") or not (text := demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))):
        return symbol
    name = ctypes.string_at(text).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name


def borrowed_symbols(library_symbols: str, object_symbols: str) -> list[str]:
    """From `nm -u` of both: what the kernel takes from outside the C, C++, OpenMP and CUDA driver libraries.

    The linker gives a version to each symbol that it found in the system's libraries. Any other would be looked up
    among those that torch has loaded, such as cuBLAS and MKL.
    """
    unresolved = re.findall(r"^\s*U ([^@\s]+)$", library_symbols, re.M)
    loaders = re.findall(r"^\s*U (dlm?open|dlv?sym)\b", object_symbols, re.M)
    return [_demangle(name) for name in unresolved + loaders if not re.match(r"cu[A-Z]|_*(kmpc|omp)_", name)]
