"""The commands that the manual gives, found by what they do and not by the words around them."""

import re
import shutil
from contextlib import contextmanager

from tests.support.world import CHECKOUT, mounted, sh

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


def code_blocks(page, language):
    """The code blocks of that language in a page under docs/."""
    text = (CHECKOUT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def meshtrace_commands():
    """Every meshtrace command line in the manual, the alerts, the help and the messages."""
    found = set()
    for file in (*PAGES, *(CHECKOUT / "tracer").rglob("*.py"), *(CHECKOUT / "contrib").iterdir()):
        text = file.read_text()
        examples = (
            re.findall(r"^ {6}(\S.*)", text, re.MULTILINE) if file.parent.name == "cli" else []
        )
        # The blocks of these two pages have tests of their own.
        blocks = [] if file.name in ("ci.md", "tutorial.md") else _in_blocks(text)
        found.update(examples, blocks, re.findall(r"`([^`\n]+)`", text))
    return sorted(each for each in found if re.match(r"(sudo )?meshtrace \S", each))


@contextmanager
def system_config(box, text):
    """Give the tests' mount namespace an /etc/meshtrace.toml."""
    top = box.write("etc/meshtrace.toml", text).parent
    for name in ("passwd", "group", "shadow", "sudoers", "hosts"):  # An overlay hides bind mounts.
        shutil.copy(f"/etc/{name}", top)
    sh("chown", "-R", "root:", top)
    with mounted("-t", "overlay", "-o", f"lowerdir={top}:/etc", "none", "/etc"):
        yield


def tutorial_steps(home):
    """Each shell block of the tutorial, with the lines of output that it shows for that block."""
    text = (CHECKOUT / "docs/tutorial.md").read_text().replace("/home/you", home)
    return [(code, shown.splitlines()) for code, shown in _STEP.findall(text)]


def _in_blocks(text):
    lines = "".join(_BLOCK.findall(text)).replace("\\\n", "").splitlines()
    return [command for line in lines if (command := _COMMENT.sub("", line).strip())]
