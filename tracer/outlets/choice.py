"""The outlets that the options ask for."""

from collections.abc import Iterator

from tracer.config.options import Options
from tracer.outlets.notify import Notifier
from tracer.outlets.progress import Notices
from tracer.sweep.state import Listener


def configured_outlets(options: Options) -> Iterator[Listener]:
    yield Notices()
    if options.textfile:
        from tracer.outlets.textfile import Textfile  # prometheus_client is slow to load.

        yield Textfile(options.textfile)
    if options.notify:
        yield Notifier(options.notify)
