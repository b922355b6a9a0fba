"""What the launcher tells each process, through one environment variable."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "SIMULATED_CUDA"
STARTUP = Path(__file__).with_name("startup")


@dataclass(frozen=True)
class Settings:
    library: str  # The compiled native part.
    devices: int = 1
    shapes_only: bool = False
    hidden: tuple[str, ...] = ()  # Packages that seem not to be installed.

    @classmethod
    def from_environment(cls) -> "Settings | None":
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def environment(self) -> dict[str, str]:
        """This process's environment, changed so that a Python that starts in it has the device."""
        paths = [str(STARTUP), str(STARTUP.parents[1]), os.environ.get("PYTHONPATH", "")]
        return os.environ | {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTEST_PLUGINS": f"{__package__}.pytest_plugin",
        }
