"""A search on a real Ray cluster of two nodes, on loopback."""

import asyncio
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

from kerneltui import __version__
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from kerneltui.judge.ray.node import Actor
from kerneltui.records import events as ev
from kerneltui.records.candidate import Candidate
from kerneltui.records.errors import InputError
from kerneltui.records.problem import Problem
from kerneltui.store.file import SessionFile
from tests.endpoint import Endpoint
from tests.scale import cluster, rig
from tests.search.kit import KERNEL, MODEL, PROBLEM

pytest.importorskip("ray")
# It passes only where its data file is a copy, and not the engine's own.
WITH_DATA = f"""{PROBLEM}
import os
assert open("data/factor.txt").read() == "2" and "kerneltui-data-" in os.path.realpath("data/factor.txt")
assert os.path.isdir("data")
"""


@pytest.fixture
def nodes(monkeypatch):
    folder = tempfile.mkdtemp(prefix="ray")  # Ray's sockets need a short path
    for name, value in (cluster.ENVIRONMENT | {"RAY_TMPDIR": folder, "TORCH_COMPILE_DISABLE": "1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, cluster.__file__, folder], **pipes) as process:
        yield process
    shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.slow
async def test_every_branch_gets_one_verdict_though_a_node_dies_in_mid_round(nodes, tmp_path, monkeypatch):
    address = nodes.stdout.readline().strip()
    assert address.startswith("127.0.0.1:")
    monkeypatch.setenv("CXX", "/bin/false")  # the engine's machine need not have a compiler
    (tmp_path / "data").mkdir()
    (tmp_path / "data/factor.txt").write_text("2")

    def devices(session):
        return {branch.verdict.device for branch in session.branches.values() if branch.verdict}

    with Endpoint(rig.Writer()) as endpoint:
        search = await rig.create(tmp_path, endpoint.url, WITH_DATA, rounds=999, ideas=1, branches=8)
        with rig.resume(search.path, "--ray", address) as engine:
            try:
                session = await search.until(
                    lambda session: engine.poll() or (len(devices(session)) == 2 and len(session.unjudged) > 3)
                )
                assert engine.poll() is None, session.reason
                judges = [one for one in rig.family(nodes.pid) if rig.is_worker(one)]
                assert len(judges) >= 4  # and their fork servers
                print(file=nodes.stdin, flush=True)
                assert await asyncio.to_thread(nodes.stdout.readline) == "killed\n"
                session = await search.until(lambda session: engine.poll() or session.notes)
                await search.send(ev.Configured({"rounds": len((await search.session()).rounds)}))
                assert await asyncio.to_thread(engine.wait, 200) == 0
            finally:
                engine.kill()
    async with await SessionFile.open(search.path) as file:
        session, samples = await file.load(), await file.samples()
        judged = [entry.event for entry in await file.events() if isinstance(entry.event, ev.BranchJudged)]
    assert rig.judged_once(judged) == sorted(session.branches)
    assert {event.verdict.outcome for event in judged} == {"correct"}
    assert any("is retired" in note.event.text for note in session.notes)
    assert {sample.device for sample in samples} == devices(session) and all(
        "/CPU" in name for name in devices(session)
    )
    await rig.until(lambda: not [one for one in judges if not rig.ended(one)], 30)


ASKS_FOR_FORMS = """
import asyncio, sys
from kerneltui.judge.interface import JudgeSpec
from kerneltui.judge.placement import open_pool
from tests.judge.kit import problem

async def main():
    source = problem("return self.conv(x)", "torch.randn(2, 3, 6, 6)", init="self.conv = nn.Conv2d(3, 4, 3)")
    async with open_pool(JudgeSpec(source, "cpu"), ray=sys.argv[1]) as pool:
        first = [rival async for rival in pool.rivals()]
        print([rival.name for rival in first if rival.time_ms], [rival async for rival in pool.rivals(first)])

asyncio.run(main())
"""


@pytest.mark.slow
def test_pytorchs_other_forms_come_from_a_node(nodes):
    """In a new process, since Ray reads the variables that keep it on loopback when it is imported."""
    command = [sys.executable, "-c", ASKS_FOR_FORMS, nodes.stdout.readline().strip()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=90)
    assert done.stdout.strip() == "['channels_last'] []", done.stderr


async def test_an_actor_builds_and_judges_on_its_copy_of_the_data_and_returns_its_errors():
    """Without Ray between the two ends."""
    spec = msgspec.msgpack.encode(JudgeSpec(Problem("twice", WITH_DATA, needs=("data",)), "cpu", data_dir="/absent"))
    actor = Actor()
    assert "its node has kerneltui" in str(await actor.open("0.0.0", spec))
    assert await actor.open(__version__, spec) == "CPU"
    try:
        assert isinstance(await actor.call("start", (), {}), InputError)  # the data has not come
        await actor.call("receive", ("data/factor.txt", b"2"), {})
        device = (await actor.call("start", (), {})).device
        build = await actor.call("build", (Candidate(MODEL, KERNEL), device, ()), {})
        assert (await actor.call("judge", (build,), {})).outcome == "correct"
        assert await actor.call("next_rival", ((), False), {}) is None  # only the compiled forms apply
    finally:
        await actor.call("leave", (), {})


@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:9", "no Ray cluster answers"), ("head", "HOST:PORT")])
async def test_a_bad_address_gets_a_message_at_once(address, message):
    async with open_pool(JudgeSpec(Problem("twice", PROBLEM), "cpu"), ray=address) as pool:
        with pytest.raises(InputError, match=message):
            await pool.start()
