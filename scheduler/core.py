"""The scheduler as a driver sees it.

Open a pass and store its ledger and records. Then ask `next_step` what to do, and tell `apply` what
happened. After each event, store the ledger and the record of that event's tool: a pass that is
killed at any moment reopens from those alone.
"""

from scheduler.events import Claimed, Close, Event, Finished, Interrupted, Start, Step, Wait
from scheduler.opening import open_named, open_pass
from scheduler.steps import next_step, seconds_left
from scheduler.transitions import apply

__all__ = [
    "Claimed",
    "Close",
    "Event",
    "Finished",
    "Interrupted",
    "Start",
    "Step",
    "Wait",
    "apply",
    "next_step",
    "open_named",
    "open_pass",
    "seconds_left",
]
