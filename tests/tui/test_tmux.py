"""The real program in a real terminal."""

import asyncio
import base64
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import termios

import psutil
import pytest

from kerneltui.records import events as ev
from tests.tui.cockpit import eventually

ATTACH = [sys.executable, "-m", "kerneltui", "attach", "live"]


class Tmux:
    """A server of its own, with tmux's default settings."""

    def __init__(self, socket):
        self.socket = socket

    def __call__(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self.socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def open(self, name, width, height, **environment):
        command = shlex.join(["env", *(f"{key}={value}" for key, value in environment.items()), *ATTACH])
        self("new-session", "-d", "-s", name, "-x", str(width), "-y", str(height), f"{command}; cat")

    async def sees(self, name, *texts):
        def screen():
            return self("capture-pane", "-p", "-t", name)

        await eventually(lambda: all(text in screen() for text in texts), screen)

    async def loses(self, name, text):
        await eventually(lambda: text not in self("capture-pane", "-p", "-t", name))

    def program(self, name):
        shell = psutil.Process(int(self("display", "-p", "-t", name, "#{pane_pid}")))
        return shell.children()[0]


@pytest.fixture
def tmux():
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        yield (server := Tmux(f"{folder}/socket"))
        server("kill-server")


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_two_terminals_steer_copy_detach_and_drop(live, tmux):
    tmux.open("small", 80, 24, NO_COLOR=1)
    tmux.open("large", 200, 60, TERM="tmux-256color", COLORTERM="")
    for name in ("small", "large"):
        await tmux.sees(name, "★ b", "__global__", "✓ correct", "61°C")
    small, large = (tmux("capture-pane", "-p", "-e", "-t", name) for name in ("small", "large"))
    assert not re.search(r"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9\d)[;m]", small)
    assert re.search(r"\x1b\[(\d+;)*7m", small)  # the cursor, reversed
    assert "38;5;" in large
    assert "38;2;" not in large

    await live.file.append(ev.Hinted("\x1b]2;owned\x07[/]a[i]"))
    await tmux.sees("large", "␛]2;owned�[/]a[i]")
    assert "owned" not in tmux("display", "-p", "-t", "large", "#{pane_title}")

    tmux("send-keys", "-t", "small", "x", "y")
    await tmux.sees("large", "✂ b")
    await eventually(lambda: "a[i] = b[tid];" in tmux("show-buffer"))
    tmux("resize-window", "-t", "small", "-x", "140", "-y", "40")
    await tmux.sees("small", "Best by round")
    tmux("send-keys", "-t", "small", "q")
    await tmux.sees("small", "The search goes on", "kerneltui attach live", "kerneltui steer live stop")

    program = tmux.program("large")
    tmux("kill-session", "-t", "large")
    await eventually(lambda: gone(program))
    assert not (await live.file.load()).stop_requested


async def test_the_editor_takes_a_kernel_and_a_hint(live, tmux, tmp_path):
    script = '#!/bin/sh\necho "editing a .${1##*.} file"; read -r line; echo "$line" >> "$1"\n'
    (editor := tmp_path / "my editor").write_text(script)
    editor.chmod(0o755)
    tmux.open("main", 120, 40, EDITOR=shlex.quote(str(editor)))
    await tmux.sees("main", "__global__")
    tmux("send-keys", "-t", "main", "e")
    await tmux.sees("main", "editing a .cu file")
    await live.round()  # the screen must neither paint over the editor nor miss this
    tmux("send-keys", "-t", "main", "// mine", "Enter")
    await tmux.sees("main", "will be judged", "18 branches")
    (submitted,) = (await live.file.load()).submissions.values()
    assert (await live.file.text(submitted.source.kernel)).endswith("}\n// mine\n")

    tmux("send-keys", "-t", "main", "ixp", "C-s")  # in one burst: x and p are letters of the hint
    await tmux.sees("main", "✎ xp")
    await tmux.loses("main", "Use it")  # the hint may show behind its box, which would take the next key
    assert not (await live.file.load()).cuts
    tmux("send-keys", "-t", "main", "i")
    await tmux.sees("main", "Use it")
    tmux("send-keys", "-t", "main", "C-o")
    await tmux.sees("main", "editing a .md file")
    tmux("send-keys", "-t", "main", "use TMA", "Enter")
    await tmux.sees("main", "Use it", "use TMA")
    tmux("send-keys", "-t", "main", "C-s")
    await tmux.sees("main", "✎ use TMA")


@pytest.mark.parametrize("clipboard", [None, "external", "on"], ids=["no tmux", "tmux", "tmux that relays"])
async def test_a_copy_reaches_the_outer_terminal(live, clipboard, request):
    command = ATTACH
    if clipboard:
        tmux = request.getfixturevalue("tmux")
        tmux.open("main", 120, 40)
        tmux("set", "-s", "set-clipboard", clipboard)
        command = ["tmux", "-u", "-S", tmux.socket, "attach", "-t", "main"]
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (40, 120))
    streams = {"stdin": slave, "stdout": slave, "stderr": slave}
    process = subprocess.Popen(command, env=os.environ | {"TERM": "xterm-256color"}, start_new_session=True, **streams)
    received = bytearray()
    asyncio.get_running_loop().add_reader(master, lambda: received.extend(os.read(master, 1 << 16)))
    try:
        await eventually(lambda: b"__global__" in received)
        os.write(master, b"y")
        copied = await eventually(lambda: re.search(rb"\x1b\]52;\w*;([\w+/=]+)(\x07|\x1b\\)", bytes(received)))
        session = await live.file.load()
        assert base64.b64decode(copied[1]).decode() == await live.file.text(
            session.branches[session.best].source.kernel
        )
    finally:
        asyncio.get_running_loop().remove_reader(master)
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)


async def test_a_terminal_that_vanishes_without_a_signal_leaves_no_process(live):
    master, slave = pty.openpty()  # it is nobody's controlling terminal, so closing it sends no SIGHUP
    process = subprocess.Popen(ATTACH, stdin=slave, stdout=slave, stderr=slave, start_new_session=True)
    os.close(slave)
    try:
        painted = b""
        while b"Correctness" not in painted:
            painted += await asyncio.to_thread(os.read, master, 1 << 16)
        os.close(master)
        await eventually(lambda: process.poll() is not None)
    finally:
        process.kill()
        process.wait()


def test_without_a_terminal_it_says_so(live):
    done = subprocess.run(ATTACH, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 2
    assert "terminal" in done.stderr
