"""Project tasks. Run them with `nox -s NAME`, or with `python3 run.py NAME` where nox is not installed."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests", "simulated_cuda"]

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml"))
# pip takes the CPU build of this release wherever its indexes offer one.
TORCH = "torch==2.13.0"
OLDEST = ("torch==2.11.0", "transformers==5.17.0", "peft==0.20.0")
ALL_EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
SHARED_ENVIRONMENT = Path(".nox", "tests").resolve()
CANNOT_SIMULATE = 77  # The simulated device's exit status where it cannot be built.
IMPORT_EXACTLY = """
import importlib, pkgutil, sys, elbowroom
assert [each.name for each in pkgutil.iter_modules(elbowroom.__path__)] == sys.argv[1:]
for module in (importlib.import_module(f"elbowroom.{name}") for name in sys.argv[1:]):
    assert all(getattr(module, name) for name in module.__all__)
"""


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def chosen_packages(session: nox.Session) -> tuple[list[str], list[str]]:
    """Split the session's arguments into the package names that lead them and the rest."""
    rest = list(session.posargs)
    names = []
    while rest and rest[0] in PACKAGES:
        names.append(rest.pop(0))
    return names, rest


def shared_python(session: nox.Session) -> str:
    """The Python of the one environment that `tests`, `types` and `simulated_cuda` use, as installing takes minutes."""
    scripts = SHARED_ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
    if shutil.which("pip", path=scripts) is None:
        session.run(sys.executable, "-m", "venv", str(SHARED_ENVIRONMENT))
    python, needs = str(scripts / "python"), (TORCH, "-e", ALL_EXTRAS, *group("test"), *group("types"))
    session.run(python, "-m", "pip", "install", "--no-compile", *needs, silent=True)  # Most files are never imported.
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # Or each process that a test starts would compile torch anew.
    session.env["PATH"] = os.pathsep.join([str(scripts), os.environ["PATH"]])
    return python


def run_tests(session: nox.Session, *arguments: str, python: tuple[str, ...] = ("python",)) -> None:
    """A process for each core, with one thread each: tiny models gain nothing from more."""
    environment = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL's trainers report their use
    session.run(*python, "-m", "pytest", "--numprocesses=auto", "--dist=worksteal", *arguments, env=environment)


@nox.session
def demo(session: nox.Session) -> None:
    """Install elbowroom and run `elbowroom-grpo demo`."""
    session.install(TORCH, "-e", ".")
    session.run("elbowroom-grpo", "demo", *session.posargs)


@nox.session(venv_backend="none")
def tests(session: nox.Session) -> None:
    """Run every test, or one package's: `tests -- grpo-replay [pytest options]`."""
    names, options = chosen_packages(session)
    run_tests(session, *(f"packages/{name}/tests" for name in names), *options, python=(shared_python(session),))


@nox.session(venv_backend="none")
def simulated_cuda(session: nox.Session) -> None:
    """Run the `cuda` tests on a simulated device: `simulated_cuda -- [package] [pytest options]`."""
    (names, options), python = chosen_packages(session), shared_python(session)
    session.env.update({"PYTHONPATH": str(Path("tests_integration").resolve()), "HF_HUB_OFFLINE": "1"})
    launcher = python, "-m", "simulated_cuda"
    # With no command it only builds the device, or says why it cannot.
    if reason := session.run(*launcher, silent=True, success_codes=[0, CANNOT_SIMULATE], stderr=None):
        session.skip(reason.strip())
    folders = (f"packages/{name}/tests" for name in names)
    run_tests(session, "-m", "cuda", "-rs", "--no-other-skips", *folders, *options, python=(*launcher, python))


@nox.session(venv_backend="none")
def sweep(session: nox.Session) -> None:
    """Train a tiny model of every architecture and write the docs' table, or try some: `sweep -- qwen3_5 gemma4`."""
    session.run(shared_python(session), "tests_integration/sweep.py", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the tests on the oldest torch, transformers and peft that are supported."""
    names, options = chosen_packages(session)
    session.install(*OLDEST, "-e", ALL_EXTRAS, *group("test"))
    run_tests(session, *(f"packages/{name}/tests" for name in names), *options)


@nox.session
def newest(session: nox.Session) -> None:
    """Run the tests on the newest releases of torch, transformers and peft."""
    names, options = chosen_packages(session)
    session.install("--upgrade", "torch", "transformers", "peft", "-e", ALL_EXTRAS, *group("test"))
    run_tests(session, *(f"packages/{name}/tests" for name in names), *options)


@nox.session(reuse_venv=False)
@nox.parametrize("name", PACKAGES, ids=PACKAGES)
def isolated(session: nox.Session, name: str) -> None:
    """Install one package alone from its wheel, and run its README's example and its tests outside the checkout."""
    package = Path("packages", name).resolve()
    extras = nox.project.load_toml(package / "pyproject.toml")["project"].get("optional-dependencies", {})
    (example,) = re.findall(r"```python\n(.*?)```", (package / "README.md").read_text(), re.DOTALL)
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        session.run("pip", "wheel", "--no-deps", str(package), silent=True)
        session.install(TORCH, *map(str, Path().glob("*.whl")))
        Path("example.py").write_text(example)
        session.run("python", "example.py")  # with no more than the package asks for
        session.install("peft", *group("test"), *(need for needs in extras.values() for need in needs))
        shutil.copytree(package, name, ignore=shutil.ignore_patterns("src", "pyproject.toml"))
        run_tests(session, "--import-mode=importlib", f"{name}/tests", *session.posargs)


@nox.session(reuse_venv=False)
@nox.parametrize("installer", ["pip", "uv"], ids=["pip", "uv"])
def installs(session: nox.Session, installer: str) -> None:
    """Install each package and the bundle from a path, a wheel and the last commit's git URL. Then run the demo."""
    session.install(TORCH, "build", "uv", *PROJECT["project"]["dependencies"])
    pip, yes = (["uv", "pip"], []) if installer == "uv" else (["python", "-m", "pip"], ["--yes"])
    root, installed = Path.cwd(), None
    with tempfile.TemporaryDirectory() as scratch, session.chdir(scratch):
        for folder, names in [*((f"packages/{name}", [name]) for name in PACKAGES), (".", PACKAGES)]:
            project = nox.project.load_toml(root / folder / "pyproject.toml")["project"]
            session.run("python", "-m", "build", "--outdir", project["name"], str(root / folder), silent=True)
            (wheel,) = Path(project["name"]).resolve().glob("*.whl")
            url = f"git+{root.as_uri()}" + f"#subdirectory={folder}" * (folder != ".")
            for source in (root / folder, wheel, url):
                if installed:
                    session.run(*pip, "uninstall", *yes, installed, silent=True)
                session.run(*pip, "install", str(source), silent=True)
                installed = project["name"]
                session.run("python", "-c", IMPORT_EXACTLY, *(name.replace("-", "_") for name in names), log=False)
                for script in project.get("scripts", ()):
                    session.run(script, "--help", silent=True)
        session.run("elbowroom-grpo", "demo", *session.posargs)


@nox.session(venv_backend="none")
def cuda(session: nox.Session) -> None:
    """Run the `cuda` tests and the GPU benchmarks in the present environment, into cuda-report.json."""
    session.run("python", "tests_integration/gpu_report.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code with ruff, and the direction of imports with import-linter."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})


@nox.session(venv_backend="none")
def types(session: nox.Session) -> None:
    """Check the source with strict mypy."""
    session.run(shared_python(session), "-m", "mypy")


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
