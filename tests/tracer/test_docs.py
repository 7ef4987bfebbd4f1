"""The manual's links lead somewhere, and it lists every page and option."""

import dataclasses
import re

import pytest

from tests.support.manual import PAGES
from tests.support.world import CHECKOUT
from tracer.config.options import Options


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert {CHECKOUT / path for path in listed} == set(PAGES[1:])


def test_every_option_is_described():
    page = (CHECKOUT / "docs/config.md").read_text()
    keys = [field.name for field in dataclasses.fields(Options) if field.metadata]
    assert keys and [key for key in keys if f"`{key}" not in page] == []
