"""Triton in a runner. Its kernels are compiled at their first launch, in the midst of the candidate's code.

    runner (hooks.py) ── Triton IR ──▶ worker (../compile_service.py) ──▶ the cache, or a fresh process (compiler.py)

Only that process fills the cache, and no candidate's code runs in it. So what is kept under a request is what that
request compiles to, whoever asked first. Meanwhile the worker holds no lock and charges no time.
"""
