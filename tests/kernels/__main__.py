"""Run the kernel-facing tests on Debian's kernels. Other arguments go to pytest."""

import argparse
import signal
import sys

from tests.kernels.cell import Cell
from tests.kernels.filesystems import FILESYSTEMS
from tests.kernels.packages import BACKPORTED, fetch_kernel, prepare_host
from tests.kernels.qemu import choose_machine
from tests.kernels.snapshot import take_snapshot
from tests.kernels.table import details, table
from tests.kernels.userland import arm64_image

SERIES = ("6.1", "6.12", BACKPORTED)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.kernels", description=__doc__, allow_abbrev=False
    )
    several = {"action": "append", "help": "may be repeated (default: all)"}
    parser.add_argument("--kernel", choices=SERIES, **several)
    parser.add_argument("--filesystem", choices=FILESYSTEMS, **several)
    parser.add_argument("--architecture", choices=("amd64", "arm64"), default="amd64")
    return parser.parse_known_args()


def main():
    options, for_pytest = parse_arguments()
    # Unwind on TERM as on Ctrl-C, so that no guest outlives us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_foreign = options.architecture == "arm64"
    prepare_host(*(("qemu-system-arm", "mmdebstrap") if is_foreign else ()))
    kernels = [fetch_kernel(series, options.architecture) for series in options.kernel or SERIES]
    userland = arm64_image() if is_foreign else None
    filesystems = [FILESYSTEMS[name] for name in options.filesystem or FILESYSTEMS]
    machine = choose_machine(kernels[0])
    outcomes = {}
    with take_snapshot() as sources:
        for cell in (Cell(kernel, each, userland) for kernel in kernels for each in filesystems):
            print(f"{cell.kernel.release} on {cell.filesystem.name} ({machine.accelerator})")
            outcomes[cell] = cell.run(machine, sources, for_pytest)
            print(details(cell, outcomes[cell]))
    print(f"\n{table(outcomes)}")
    return 0 if all(outcome and outcome.is_good for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
