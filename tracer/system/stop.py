"""The request to end a pass in good order."""

import os
import select
import signal


class Stop:
    """Counts INT, TERM and HUP from now on, instead of dying of them."""

    is_signalled = False  # for work that is too far from the loop to be handed a Stop

    def __init__(self, lifeline: int | None = None) -> None:
        """End of file on the pipe `lifeline` counts as a signal: its writer has exited."""
        self.signals = 0
        self.descriptor = os.eventfd(0)  # readable after the first signal
        self._lifeline = lifeline
        signal.signal(signal.SIGINT, self._count)
        signal.signal(signal.SIGTERM, self._count)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as nohup leaves it
            signal.signal(signal.SIGHUP, self._count)

    @property
    def requested(self) -> bool:
        if self._lifeline is not None and select.select([self._lifeline], [], [], 0)[0]:
            self._lifeline = None
            self.signals += 1
        return self.signals > 0

    def _count(self, *_: object) -> None:
        Stop.is_signalled = True
        self.signals += 1
        os.eventfd_write(self.descriptor, 1)
