"""What pytest does on the simulated device: it skips the tests that only a card can settle, and no others."""

import re

import pytest

MOST_SKIPPED = 15
_INDUCTOR = "Inductor compiles its kernels for a real driver"
NEEDS_A_CARD = {
    r"test_ops.py::test_compile_with_no_graph_break\[cuda-inductor": _INDUCTOR,
    r"test_models.py::test_torch_compile\[cuda-True": _INDUCTOR,
    r"test_mixes.py::test_on_two_ranks\[cuda": "NCCL needs two real GPUs",
    r"test_torch_features.py::test_a_tangent_passes_through\[cuda": "this device has no forward-mode AD",
}
_PREFIX = "Only a card can settle it: "


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--no-other-skips", action="store_true", help="fail a `cuda` test that skips for another reason")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    skipped = [(item, why) for item in items for name, why in NEEDS_A_CARD.items() if re.search(name, item.nodeid)]
    if len(skipped) > MOST_SKIPPED:
        raise pytest.UsageError(f"{len(skipped)} tests need a card, and at most {MOST_SKIPPED} may.")
    for item, why in skipped:
        item.add_marker(pytest.mark.skip(reason=_PREFIX + why))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> pytest.TestReport:
    report = yield
    if report.skipped and item.config.getoption("no_other_skips") and _PREFIX not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"It skipped, and is not in NEEDS_A_CARD: {report.longrepr}"
    return report
