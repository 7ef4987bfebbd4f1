"""The one error that this package raises on purpose."""


class Unavailable(Exception):
    """The probes cannot run on this machine. The mend says how to make them run."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
