"""Run nox sessions with nothing installed but Python: `python3 run.py demo`, `python3 run.py tests`.

Arguments after `--` go to the sessions. Everything that is installed lands under `.nox/`.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".nox" / "_nox"


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"elbowroom needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    python = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"
    ready = ENVIRONMENT / "ready"  # written last, so that an interrupted set-up is done again
    if not ready.exists():
        venv.create(ENVIRONMENT, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "nox>=2025.5.1"], check=True)
        ready.touch()
    sessions = ["--sessions", *sys.argv[1:]] if sys.argv[1:] else ["--list"]
    return subprocess.call([python, "-m", "nox", *sessions], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
