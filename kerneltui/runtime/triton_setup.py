"""What Triton needs to run a candidate in any thread. It is imported only by name, since torch may come without it."""

import importlib

import torch

from .library import BuildError


def allocate_in_every_thread() -> None:
    """`triton.set_allocator` holds only in the thread that called it, and autograd and torch.compile use others.

    This changes nothing but the error that Triton raises where no allocator is set.
    """
    unset = importlib.import_module("triton.runtime._allocation").NullAllocator
    unset.__call__ = lambda self, size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda")


def start_triton(on_gpu: bool) -> None:
    """Raises where Triton is missing or cannot run, which its first launch would otherwise find."""
    triton = importlib.import_module("triton")
    if on_gpu:
        triton.runtime.driver.active.get_current_target()  # this builds a module with the C compiler
    if not on_gpu and not triton.knobs.runtime.interpret:
        raise BuildError("the kernel is in Triton, which runs on the CPU only with TRITON_INTERPRET=1")
    allocate_in_every_thread()
