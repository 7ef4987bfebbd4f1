"""A pytest plugin that records which hard cases were let off as inconclusive."""

from tests.kernels.outcome import EXCUSED
from tests.support.cases import is_excused


def pytest_runtest_call(item):
    swept, name = item.funcargs.get("swept"), item.funcargs.get("name")
    case = getattr(item.module, "CASES", {}).get(name)
    if swept and case and is_excused(swept, name, case):
        item.user_properties.append((EXCUSED, f"{swept.backend}/{name}"))
