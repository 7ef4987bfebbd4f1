import shutil

import pytest

from tests.report.browser import start_browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on PATH")
    with start_browser(program, tmp_path_factory.mktemp("profile")) as started:
        yield started
