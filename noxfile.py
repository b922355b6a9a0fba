"""Project tasks. Run them with `nox -s NAME`, or with `python3 run.py NAME` where nox is not installed."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml"))
# pip takes the CPU build of this release wherever its indexes offer one.
TORCH = "torch==2.13.0"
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
    session.run("pytest", *(f"packages/{name}/tests" for name in names), *options)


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
