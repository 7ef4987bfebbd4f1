import os

import pytest

from tests.support.box import Box
from tests.support.world import World, enter_world


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skipped test is a failed one: a green run must mean that the kernel was tested."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def world():
    if os.geteuid() != 0:
        pytest.skip("needs root; `make test` uses sudo")
    with enter_world() as entered:
        yield entered


@pytest.fixture
def box(world: World):
    with Box(world) as made:
        yield made


@pytest.fixture
def uncontained(box):
    """Has the box's `sweep` and `run` use the real files."""
    box.is_uncontained = True


@pytest.fixture(scope="module", params=["ebpf", "fanotify"])
def backend(request):
    return request.param
