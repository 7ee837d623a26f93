"""Checks each configuration that `triton.autotune` could choose where the kernel is used."""

import msgspec

from kerneltui.judge.worker.accuracy.checklist import OWN
from kerneltui.judge.worker.trial.calls import Calls
from kerneltui.records.verdict import Check

AUTOTUNE = "autotune"


def check_each_config(calls: Calls, count: int) -> None:
    case = calls.checklist.case(OWN.recipes[0])
    for place in range(count):
        calls.force_config(place)
        report = calls.watched(case.draw)
        check = case.check(AUTOTUNE, calls.results(report), calls.checklist.known.get(OWN.name))
        if check.status == "failed":
            calls.record(
                msgspec.structs.replace(check, detail=f"with {report.forced_configs}, {check.detail}"),
                "Any configuration may be chosen, so each must be right",
            )
    calls.force_config(None)
    calls.record(Check(AUTOTUNE, "passed", detail=f"{count} configurations"))
