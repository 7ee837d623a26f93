"""What a day of readings of eight GPUs, one a second each, adds to a session. python benchmarks/readings.py

The readings are made up, with every field filled: only their size matters. The baseline is their size unthinned.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parent.parent))

from kerneltui.records.hardware import Sample
from kerneltui.store.file import SessionFile
from tests.store.kit import CREATED

CARDS, SECONDS, TARGET_MB = 8, 86_400, 50
READING = ("NVIDIA H100 80GB HBM3", 100.0, 61_234_567_890, 85_520_809_984, 651.2, 700.0, 71, 1980, 2619, ("power cap",))


async def main(path):
    start, unthinned, largest = time.time(), 0, 0
    async with await SessionFile.create(path, CREATED) as file:
        for minute in range(0, SECONDS, 60):
            times = (start + minute + second for second in range(60))
            samples = [Sample(at, f"node-12/GPU {card}", *READING, 0, 0) for at in times for card in range(CARDS)]
            await file.add_samples(samples)
            unthinned, largest = unthinned + len(msgspec.json.encode(samples)), max(largest, path.stat().st_size)
        kept = len(await file.samples(limit=CARDS * SECONDS))
    print(f"{CARDS * SECONDS:,} readings, {unthinned / 1e6:.0f} MB as they came; {kept:,} kept")
    print(f"the file reached {largest / 1e6:.1f} MB (target {TARGET_MB})")
    return largest < TARGET_MB * 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not asyncio.run(main(Path(scratch, "day.ktui"))))
