"""The locks that keep timings apart."""

import asyncio
import threading

import pytest

from kerneltui.hardware.locks import DeviceLock
from kerneltui.records.errors import InputError


async def test_a_timing_waits_for_builds_and_new_builds_wait_for_it():
    order = []

    async def hold(name, mode):
        async with DeviceLock("test").awaited(mode):
            order.append(name)

    async with DeviceLock("test").awaited("shared"):
        await hold("another build", "shared")
        waiting = [asyncio.create_task(hold("timing", "alone")), asyncio.create_task(hold("late build", "shared"))]
        await asyncio.sleep(0)
        order.append("first build")
    await asyncio.gather(*waiting)
    assert order == ["another build", "first build", "timing", "late build"]


def test_long_work_gives_way_to_a_timing_that_waits():
    order, work = [], DeviceLock("test")

    def time_it():
        with DeviceLock("test").held("alone"):
            order.append("timing")

    with work.held("shared"):
        work.give_way(lambda: order.append("nobody waits"))
        (timing := threading.Thread(target=time_it)).start()
        while not order:
            work.give_way(lambda: order.append("settled"))
        order.append("work")
    timing.join()
    assert order == ["settled", "timing", "work"]


def test_a_missing_folder_is_named_with_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELTUI_LOCKS", str(tmp_path / "gone"))
    with pytest.raises(InputError, match=r"no folder .*gone .*KERNELTUI_LOCKS"), DeviceLock("cpu").held("alone"):
        pass
