"""The built package works away from the checkout."""

import sys
import zipfile

from tests.support.box import finish
from tests.support.world import CHECKOUT, sh


def test_wheel_built_from_the_sdist_sweeps_with_ebpf(box):
    dist, venv = box.root / "dist", box.root / "venv"
    sh(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        dist,
        CHECKOUT,
        capture_output=True,
    )
    (wheel,) = dist.glob("*.whl")
    sources = {
        str(path.relative_to(CHECKOUT))
        for package in ("bpf", "scheduler", "tracer")
        for path in (CHECKOUT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert sources <= set(zipfile.ZipFile(wheel).namelist())

    sh(sys.executable, "-m", "venv", "--without-pip", venv)
    sh(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        wheel,
    )
    # The dependencies are borrowed, so that the test needs no network.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(f"{box.world.root}/site\n")
    box.forger("mesh-a")
    result = finish(box.spawn(venv / "bin/meshtrace", "sweep", "--json"))
    assert (result.code, result.json["backend"]) == (1, "ebpf")

    # As after an upgrade of Python, which leaves the packages in the old version's folder.
    site.rename(site.with_name("lost"))
    result = finish(box.spawn(venv / "bin/meshtrace", "sweep"))
    assert (result.code, "the installation is broken" in result.err) == (2, True)
