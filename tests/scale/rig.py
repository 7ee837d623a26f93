"""A search by the real engine, compiler and judge, in a process of its own, with a scripted model."""

import asyncio
import itertools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.search.kit import KERNEL, PROBLEM, Author, Search, code


class Writer(Author):
    """Every kernel is correct and compiles to new code, so that neither a build nor a verdict is reused."""

    def __init__(self):
        super().__init__()
        self.serials = itertools.count()

    def write(self, prompt):
        return code(kernel=f'{KERNEL}extern "C" int serial() {{ return {next(self.serials)}; }}\n')

    repair = write


def isolate(folder):
    """For a benchmark: keep it away from the user's sessions, settings, keys and timings."""
    Path(folder, "tmp").mkdir()
    os.environ.pop("OPENAI_API_KEY", None)
    os.environ.update(
        KERNELTUI_HOME=f"{folder}/home",
        KERNELTUI_CACHE=f"{folder}/cache",
        KERNELTUI_LOCKS=folder,
        XDG_CONFIG_HOME=f"{folder}/config",
        TMPDIR=f"{folder}/tmp",
    )


async def create(folder, url, source=PROBLEM, **config):
    (problem := Path(folder, "twice.py")).write_text(source)
    return await Search.create(problem, url, **{"fresh": True, "plateau": 0, "near_limit": 0} | config)


def resume(path, *flags, **options):
    """torch.compile is switched off: it would take most of the time, and is not what is tried here."""
    command = [sys.executable, "-m", "kerneltui", "resume", str(path), "--headless", *flags]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    return subprocess.Popen(command, env=environment, **{"stdout": subprocess.DEVNULL} | options)


def family(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def is_worker(process):
    with suppress(psutil.Error):
        return "kerneltui.judge.worker" in process.cmdline()
    return False


def workers(pid, depth):
    """Below an engine: its judges at depth 1, their fork servers at 2, and runners at 3. Its launchers do not count."""
    found = [psutil.Process(pid)]
    for _ in range(depth and depth + 1):
        parents, found = found, []
        for parent in parents:
            with suppress(psutil.Error):
                found += filter(is_worker, parent.children())
    return found


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


async def until(condition, seconds=240):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.03)
    return result


def judged_once(verdicts):
    """Their ids, less those that replace a disturbed timing, or confirm the branch that this made the best."""
    ids, latest, retimed = [], {}, False
    for event in verdicts:
        before, latest[event.id] = latest.get(event.id), event.verdict
        if before and before.disturbed and not event.verdict.disturbed:
            retimed = True
        elif not (before and retimed and event.verdict.confirmed and not before.confirmed):
            ids.append(event.id)
    return sorted(ids)
