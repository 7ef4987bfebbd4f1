"""The kernel side: the eBPF probes, their loader and the records that they send."""


class Unavailable(Exception):
    """The probes cannot run on this machine. The hint says how to make them run."""

    def __init__(self, cause: str, hint: str, log: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.log = log  # the verifier's, if it refused a program
