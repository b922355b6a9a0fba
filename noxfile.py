"""Project tasks. Run them with `nox -s NAME`, or with `python3 run.py NAME` where nox is not installed."""

import shutil
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml"))
# pip takes the CPU build of this release wherever its indexes offer one.
TORCH = "torch==2.13.0"
OLDEST = ("torch==2.11.0", "transformers==5.17.0", "peft==0.20.0")
ALL_EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def chosen_packages(session: nox.Session) -> tuple[list[str], list[str]]:
    """Split the session's arguments into the package names that lead them and the rest."""
    rest = list(session.posargs)
    names = []
    while rest and rest[0] in PACKAGES:
        names.append(rest.pop(0))
    return names, rest


def run_tests(session: nox.Session, *arguments: str) -> None:
    """A process for each core, with one thread each: tiny models gain nothing from more."""
    session.run("pytest", "--numprocesses=auto", "--dist=worksteal", *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
def demo(session: nox.Session) -> None:
    """Install elbowroom and run `elbowroom-grpo demo`."""
    session.install(TORCH, "-e", ".")
    session.run("elbowroom-grpo", "demo", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test, or one package's: `tests -- grpo-replay [pytest options]`."""
    names, options = chosen_packages(session)
    session.install(TORCH, "-e", ALL_EXTRAS, *group("test"))
    run_tests(session, *(f"packages/{name}/tests" for name in names), *options)


@nox.session
def oldest(session: nox.Session) -> None:
    """The same, on the oldest torch, transformers and peft that are supported."""
    names, options = chosen_packages(session)
    session.install(*OLDEST, "-e", ALL_EXTRAS, *group("test"))
    run_tests(session, *(f"packages/{name}/tests" for name in names), *options)


@nox.session(reuse_venv=False)
@nox.parametrize("name", PACKAGES, ids=PACKAGES)
def isolated(session: nox.Session, name: str) -> None:
    """Install one package alone from its wheel, and run its tests, with its README's example, outside the checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        session.run("pip", "wheel", "--no-deps", "--wheel-dir", scratch, f"packages/{name}", silent=True)
        session.install(TORCH, *map(str, Path(scratch).glob("*.whl")))
        session.run("python", "-c", f"import elbowroom.{name.replace('-', '_')}")  # before the tests' own needs
        session.install("peft", *group("test"), *(["bitsandbytes", "tensorboard", "wandb"] * (name == "grpo-replay")))
        shutil.copytree(f"packages/{name}", Path(scratch, name), ignore=shutil.ignore_patterns("src", "pyproject.toml"))
        with session.chdir(Path(scratch, name)):
            run_tests(session, "--import-mode=importlib", "tests", *session.posargs)


@nox.session(venv_backend="none")
def cuda(session: nox.Session) -> None:
    """Run the `cuda` tests and the GPU benchmarks in the present environment, into cuda-report.json."""
    session.run("python", "gpu_report.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code with ruff."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with strict mypy."""
    session.install(TORCH, *PROJECT["project"]["dependencies"], *group("types"))
    session.run("mypy")


@nox.session
def build(session: nox.Session) -> None:
    """Build an sdist and a wheel of the bundle and of each package, into dist/."""
    session.install("build")
    for folder in [".", *(f"packages/{name}" for name in PACKAGES)]:
        session.run("python", "-m", "build", "--outdir", "dist", folder, silent=True)


@nox.session
def bench(session: nox.Session) -> None:
    """Run every benchmark, one package's, or one: `bench -- grpo-replay step [its options]`."""
    names, rest = chosen_packages(session)
    stem, *options = rest or ["*"]
    scripts = [
        script
        for name in names or PACKAGES
        for script in sorted(Path("packages", name, "benchmarks").glob(f"bench_{stem}.py"))
    ]
    if not scripts:
        session.error(f"There is no benchmark bench_{stem}.py.")
    session.install(TORCH, "-e", ".", *group("test"))
    for script in scripts:
        session.run("python", str(script), *options)
