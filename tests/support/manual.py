"""The commands that the manual gives, found by what they do and not by the words around them."""

import re

from tests.support.world import CHECKOUT

_BLOCK = re.compile(r"^ *```(?:sh|bash|shell)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_COMMENT = re.compile(r"(^|\s+)#( .*)?$")
_STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
_README = CHECKOUT / "README.md"
PAGES = (_README, CHECKOUT / "CONTRIBUTING.md", *sorted((CHECKOUT / "docs").glob("*.md")))


def readme_commands():
    """The lines of its shell blocks, in order. Other blocks show output, and are not to be run."""
    return _in_blocks(_README.read_text())


def documented(pattern):
    """The first command that matches it whole, in a shell block or in backticks, README first."""
    for page in PAGES:
        text = page.read_text()
        for command in (*_in_blocks(text), *re.findall(r"`([^`\n]+)`", text)):
            if re.fullmatch(pattern, command):
                return command
    raise AssertionError(f"the manual gives no command that matches {pattern}")


def tutorial_steps(home):
    """Each shell block of the tutorial, with the lines of output that it shows for that block."""
    text = (CHECKOUT / "docs/tutorial.md").read_text().replace("/home/you", home)
    return [(code, shown.splitlines()) for code, shown in _STEP.findall(text)]


def _in_blocks(text):
    lines = "".join(_BLOCK.findall(text)).replace("\\\n", "").splitlines()
    return [command for line in lines if (command := _COMMENT.sub("", line).strip())]
