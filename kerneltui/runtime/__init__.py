"""The code that an export carries. This folder is copied into it as it is.

So every file here imports only torch, the standard library, its neighbours (relatively) and, if it is needed, Triton.
The files beside this one also serve kerneltui itself: the engine imports `library` and `toolchain`, which like this
file must not import torch, and the judge's runner imports `binding`, `instances`, `triton_setup` and `weights`.
`drop_in` runs only inside an export, and `patch` only inside a patch.
"""
