"""Run a command in which every Python process has a simulated CUDA device."""

import argparse
import os
import sys

from .build import built_library, obstacle
from .settings import Settings

CANNOT_SIMULATE = 77  # The exit status that test harnesses read as "skipped".


def main() -> None:
    parser = argparse.ArgumentParser("python -m simulated_cuda", description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many there are")
    parser.add_argument("--shapes-only", action="store_true", help="compute no large tensor, so that any model runs")
    parser.add_argument("--hide", default="", help="packages that seem not to be installed, with commas between")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="with none, the device is only built")
    options = parser.parse_args()
    if reason := obstacle():
        print(f"CUDA cannot be simulated here: {reason}.")
        sys.exit(CANNOT_SIMULATE)
    hidden = tuple(filter(None, options.hide.split(",")))
    settings = Settings(str(built_library()), options.devices, options.shapes_only, hidden)
    if options.command:
        os.execvpe(options.command[0], options.command, settings.environment())


main()
