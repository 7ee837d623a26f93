from kerneltui.records import events as ev


async def test_a_command_runs_when_the_search_needs_the_operator_and_when_it_ends(new, tmp_path):
    log = tmp_path / "notified"
    notify = f'echo "$KERNELTUI_SESSION $KERNELTUI_STATE $KERNELTUI_REASON" >> {log}'
    search = await new(gate="wait", new={"notify": notify})
    search.start()
    await search.until(lambda session: session.gate and log.exists() and log.read_text())
    await search.send(ev.Continued())
    await search.task
    assert log.read_text().splitlines() == [
        "twice waiting at the gate before round 1",
        "twice done reached the round limit: 2 rounds",
    ]
    assert b"notified" not in search.path.read_bytes()
