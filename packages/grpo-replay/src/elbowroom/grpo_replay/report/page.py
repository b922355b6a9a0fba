"""Writing report.html from a run's files. They are read a line at a time, so a long run takes no more memory."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from .averages import Averages
from .files import EVAL_METRICS, METRICS, REPORT, SAMPLES

_MOST_POINTS = 500  # In a longer run, each point is the mean of several steps.
_SAMPLE_BYTES = 20 * 2**20  # Past this, groups are left out at even intervals.
_TIMES = ("step_time", "time/rollout", "time/rewards", "time/update")
_DATA_MARK = "RUN_DATA"


class RunDescription(NamedTuple):
    """What the report shows beside the run's files. Sizes are in bytes, and `parts` are those of the peak."""

    model: str
    options: dict[str, Any]
    peak: int
    budget: int | None
    parts: dict[str, int]


def write_page(folder: Path, run: RunDescription, steps: int, findings: Iterable[str]) -> None:
    """Replace the report of a run that has taken this many steps."""
    curves, seconds = _curves(_records(folder / METRICS), math.ceil(steps / _MOST_POINTS) or 1)
    summary = run._asdict() | {"name": folder.resolve().name, "steps": steps, "seconds": seconds}
    summary |= {"findings": list(findings), "curves": curves | _curves(_records(folder / EVAL_METRICS), 1)[0]}
    before, _, after = files(__package__).joinpath("page.html").read_text(encoding="utf-8").partition(_DATA_MARK)
    with (unfinished := folder / f".{REPORT}").open("w", encoding="utf-8") as page:
        page.write(f"{before}[{_in_script(summary)}")
        page.writelines(f",\n{_in_script(group)}" for group in _thinned(folder / SAMPLES))
        page.write(f"]{after}")
    unfinished.replace(folder / REPORT)


def _in_script(value: Any) -> str:
    """Return JSON with no `<`, so that no text can end its script element. Infinity is not JSON, and becomes text."""
    plain = json.loads(json.dumps(value), parse_constant=str)
    return json.dumps(plain).replace("<", "\\u003c")


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


def _thinned(path: Path) -> Iterator[dict[str, Any]]:
    stride = math.ceil(path.stat().st_size / _SAMPLE_BYTES) if path.exists() else 1
    return (record for index, record in enumerate(_records(path)) if index % stride == 0)


def _curves(records: Iterable[dict[str, Any]], span: int) -> tuple[dict[str, Any], dict[str, float]]:
    """Return each metric's points as [step, mean of `span` records], and the total seconds of a step's parts."""
    curves, means, seconds = defaultdict(list), Averages(), dict.fromkeys(_TIMES, 0.0)

    def add_point() -> None:
        point = means.take()
        for name in point.keys() - {"step"}:
            curves[name].append([point["step"], float(f"{point[name]:.5g}")])

    for count, record in enumerate(records, 1):
        means.add({name: value for name, value in record.items() if isinstance(value, int | float)})
        seconds = {name: total + (record.get(name) or 0) for name, total in seconds.items()}
        if count % span == 0:
            add_point()
    add_point()
    return dict(sorted(curves.items())), seconds
