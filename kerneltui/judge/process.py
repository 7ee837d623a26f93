"""Runs a tool as a process group of its own, which ends whole on a time-out or a cancellation."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kerneltui.judge.text import read_log


def signal_group(leader: int, sent: int = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, sent)


async def run_tool(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], seconds: float, most: int = 64_000
) -> tuple[int | None, str]:
    """The exit status, None after a time-out, and what the tool printed."""
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=folder,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    status = None
    try:
        with suppress(TimeoutError):
            status = await asyncio.wait_for(process.wait(), seconds)
    finally:
        signal_group(process.pid)
        await process.wait()
    return status, read_log(log, most)
