"""Write requirements.lock again, with the newest releases that pyproject.toml and its dev extra allow.

Run it with the oldest supported Python. torch stays at the lock's version unless one is given: `lock.py 2.14.1`.
"""

import json
import subprocess
import sys

from setup import LOCK, ROOT, package_name, pins

HEADER = "# The versions that ./start, ./check and CI install. To renew them: python3 scripts/lock.py\n"


def main() -> None:
    locked = dict(line.split("==") for line in pins(LOCK.read_text(), None))
    torch = sys.argv[1] if sys.argv[1:] else locked["torch"]
    resolve = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-"]
    report = json.loads(subprocess.check_output([*resolve, f"{ROOT}[dev]", f"torch=={torch}"]))
    # Without its local part, "2.13.0+cpu", a version admits every build of that release.
    versions = {
        package_name(item["metadata"]["name"]): item["metadata"]["version"].partition("+")[0]
        for item in report["install"]
    }
    del versions["kerneltui"]
    LOCK.write_text(HEADER + "".join(f"{name}=={version}\n" for name, version in sorted(versions.items())))


if __name__ == "__main__":
    main()
