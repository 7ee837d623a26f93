"""The `kernel` module that model.py imports: each extern "C" function of a library, with its arguments checked.

The judge's runner and an export both call a kernel through it. A bad argument raises TypeError, ValueError or
OverflowError, and a failed launch RuntimeError.
"""

import ast
import ctypes
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .library import open_library

_INTEGERS = {
    f"{sign}int{bits}": (getattr(ctypes, f"c_{sign}int{bits}"), low, low + 2**bits - 1)
    for bits in (8, 16, 32, 64)
    for sign, low in (("", -(2 ** (bits - 1))), ("u", 0))
}
_VALUES: dict[str, Any] = {"float32": ctypes.c_float, "float64": ctypes.c_double, "bool": ctypes.c_bool}
_VALUES |= {name: kind for name, (kind, _, _) in _INTEGERS.items()}
_FLOAT32_MAX = 3.4028235677973366e38  # the largest that rounds to a finite value

# Types that are not here, such as void, char and structs, take a tensor of any dtype.
_POINTEES: dict[str, tuple[torch.dtype, ...]] = {
    "float64": (torch.float64, torch.complex128),
    "float32": (torch.float32, torch.complex64),
    "float16": (torch.float16,),
    "bfloat16": (torch.bfloat16,),
    "bool": (torch.bool,),
    "int16": (torch.int16, torch.uint16),
    "uint16": (torch.uint16, torch.int16, torch.float16, torch.bfloat16),
    "int32": (torch.int32, torch.uint32),
    "uint32": (torch.uint32, torch.int32),
    "int64": (torch.int64, torch.uint64),
    "uint64": (torch.uint64, torch.int64),
}

# Checks in a loop would take longer than the launch, so each function gets a wrapper with its own written out.
_CALL = """
def call(*arguments):
    if len(arguments) != {count}:
        checked(arguments)
    [{names}] = arguments
    result = function({values}{stream}) if {tests} else function(*checked(arguments), {stream})
    if last_error and (message := last_error()):
        failed(message)
    return result
"""
_NAMES: dict[str, Any] = {"torch": torch, "TENSORS": (Tensor, torch.nn.Parameter)}
_NAMES |= {f"_{kind}": dtypes for kind, dtypes in _POINTEES.items()}


def load(path: str, prototypes: Mapping[str, Any], macros: Mapping[str, str], target: str) -> ModuleType:
    """`prototypes` maps a name to {"returns": type, "parameters": [{"name", "type", "pointer"}]}."""
    library = open_library(path, on_gpu=target == "cuda")
    module = ModuleType("kernel")
    for name, text in macros.items():
        setattr(module, name, _macro_value(text))
    for name, prototype in prototypes.items():
        if hasattr(library, name):
            setattr(module, name, _bind(library, name, prototype, target))
    return module


def python_values(macros: Mapping[str, str]) -> dict[str, object]:
    """The globals that a kernel.py in Triton starts with: its tuned values."""
    return {name: _python_value(text) for name, text in macros.items()}


def _python_value(text: str) -> object:
    """A word that is no literal, such as tf32x3, is a string."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    return text


def pin(parameter: torch.nn.Parameter) -> None:
    """Promise that the parameter keeps its memory and its layout for good. Calls then take it without a check."""
    if parameter.is_contiguous():
        kinds = ["void", *(kind for kind, dtypes in _POINTEES.items() if parameter.dtype in dtypes)]
        parameter.__dict__.update({_pin_name(kind, parameter.device.type): parameter.data_ptr() for kind in kinds})


def _pin_name(kind: str, target: str) -> str:
    return f"_pinned_{target}_{kind if kind in _POINTEES else 'void'}"


def _macro_value(text: str) -> object:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text.rstrip("uUlLf")))
    return text


def _bind(library: ctypes.CDLL, name: str, prototype: Mapping[str, Any], target: str) -> Callable[..., Any]:
    parameters = list(prototype["parameters"])
    function = library[name]
    function.restype = _VALUES.get(prototype["returns"])
    function.argtypes = [
        ctypes.c_void_p if p["pointer"] else _VALUES.get(p["type"], ctypes.c_void_p) for p in parameters
    ]
    takes_stream = bool(parameters) and parameters[-1]["type"] == "stream"
    if takes_stream:
        parameters.pop()
    converters = [_converter(f"kernel.{name}: {p['name']}", p["type"], p["pointer"], target) for p in parameters]
    last_error = library.kerneltui_last_error if target == "cuda" else None
    if last_error:
        last_error.restype = ctypes.c_char_p

    def checked(arguments: tuple[object, ...]) -> list[object]:
        if len(arguments) != len(converters):
            names = ", ".join(parameter["name"] for parameter in parameters)
            stream = "; the stream is filled in" if takes_stream else ""
            raise TypeError(f"kernel.{name} takes {len(converters)} arguments ({names}{stream}), got {len(arguments)}")
        return list(map(operator.call, converters, arguments))

    def failed(message: bytes) -> None:
        raise RuntimeError(f"kernel.{name}: CUDA error: {message.decode()}")

    usual = [_usual(place, p["type"], p["pointer"], target) for place, p in enumerate(parameters)]
    source = _CALL.format(
        count=len(usual),
        names="".join(f"a{place}, " for place in range(len(usual))),
        tests=" and ".join([test for test, _ in usual] or ["True"]),
        values="".join(f"{value}, " for _, value in usual),
        stream="torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())" if takes_stream else "",
    )
    scope = {"function": function, "checked": checked, "last_error": last_error, "failed": failed, **_NAMES}
    exec(compile(source, f"<kernel.{name}>", "exec"), scope)
    call: Callable[..., Any] = scope["call"]
    call.__name__ = name
    return call


def _usual(place: int, kind: str, pointer: bool, target: str) -> tuple[str, str]:
    """The test that an argument is surely right, and its value for ctypes. `_converter` deals with any other."""
    name = f"a{place}"
    if pointer:
        dtype = f" and {name}.dtype in _{kind}" if kind in _POINTEES else ""
        device = "is_cuda" if target == "cuda" else "is_cpu"
        test = f"type({name}) in TENSORS{dtype} and {name}.{device} and {name}.is_contiguous()"
        pinned = f"getattr({name}, {_pin_name(kind, target)!r}, 0)"
        return f"(p{place} := {pinned} or {test} and {name}.data_ptr())", f"p{place}"
    if kind in _INTEGERS:
        return f"type({name}) is int and {_INTEGERS[kind][1]} <= {name} <= {_INTEGERS[kind][2]}", name
    if kind in ("float32", "float64"):
        return f"type({name}) is float and {-_FLOAT32_MAX} <= {name} <= {_FLOAT32_MAX}", name
    return f"type({name}) is bool" if kind == "bool" else "False", name


def _converter(label: str, kind: str, pointer: bool, target: str) -> Callable[[Any], object]:
    dtypes, on_gpu = _POINTEES.get(kind), target == "cuda"

    def tensor(value: Any) -> object:
        if value is None:
            return None
        if not isinstance(value, Tensor):
            raise TypeError(f"{label} is a pointer, so it takes a tensor or None, got {type(value).__name__}")
        if dtypes and value.dtype not in dtypes:
            raise TypeError(f"{label} points to {kind}, got a tensor of {value.dtype}")
        if not (value.is_cuda if on_gpu else value.is_cpu):
            raise ValueError(f"{label} must be on the {target} device, got a tensor on {value.device}")
        if not value.is_contiguous():
            raise ValueError(
                f"{label} must be contiguous, got shape {tuple(value.shape)} with strides {value.stride()}"
            )
        return value.data_ptr()

    def integer(value: Any) -> object:
        _, low, high = _INTEGERS[kind]
        if isinstance(value, Tensor) or not hasattr(value, "__index__"):
            raise TypeError(f"{label} takes an integer, got {type(value).__name__}")
        if not low <= (number := operator.index(value)) <= high:
            raise OverflowError(f"{label} is {kind}, and {number} does not fit")
        return number

    def number(value: Any) -> object:
        if isinstance(value, Tensor) or not hasattr(value, "__float__"):
            raise TypeError(f"{label} takes a number, got {type(value).__name__}")
        if kind == "float32" and _FLOAT32_MAX < abs(value) < float("inf"):
            raise OverflowError(f"{label} is float32, and {value} does not fit")
        return bool(value) if kind == "bool" else float(value)

    def unknown(value: Any) -> object:
        raise TypeError(f"{label} has type {kind}. Use pointers, integers, float, double, bool and a last cudaStream_t")

    return tensor if pointer else integer if kind in _INTEGERS else number if kind in _VALUES else unknown
