"""The programs that an arm64 guest runs. An x86-64 guest runs the host's own."""

import hashlib
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.kernels.packages import DOWNLOADS, as_root, debian_sources
from tests.support.world import CHECKOUT, sh

_SCRIPT = Path(__file__).with_name("arm64-image")
_TEST_MODULES = ("pytest", "pytest-timeout", "pyyaml")
_PLATFORMS = ("manylinux2014_aarch64", "manylinux_2_28_aarch64")


def arm64_image():
    """A disk image that holds Debian and the Python packages. It is kept until either changes."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    modules = [*project["dependencies"], *_TEST_MODULES]
    recipe = hashlib.sha256(_SCRIPT.read_bytes() + " ".join(modules).encode()).hexdigest()
    image = DOWNLOADS / f"arm64-{recipe[:12]}.img"
    if image.exists():
        return image
    print("Unpacking Debian for arm64", flush=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
        folder, unfinished = Path(scratch, "modules"), Path(scratch, "image")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        platforms = [f"--platform={name}" for name in _PLATFORMS]
        sh(*pip, "--only-binary=:all:", *platforms, "--target", folder, *modules)
        unfinished.touch()
        as_root(_SCRIPT, unfinished, folder, *debian_sources())
        unfinished.rename(image)
    return image
