"""The entry point."""

import sys

from tracer.errors import Status


def main() -> None:
    # Python's own status for a broken installation is 1, which here would mean a forgery.
    try:
        from tracer.cli import tracing, reading, setup  # noqa: F401  # isort: skip (in help order)
        from tracer.cli.app import dispatch
    except ImportError as error:
        print(f"meshtrace: the installation is broken ({error}); reinstall it", file=sys.stderr)
        sys.exit(Status.FAULT)
    sys.exit(dispatch())
