"""The report that ends a pass."""

from tracer.report.documents import sweep_document
from tracer.report.sweep_text import sweep_lines
from tracer.report.terminal import show, show_json
from tracer.sweep.state import Listener, Sweep


class Summary(Listener):
    def closed(self, sweep: Sweep) -> None:
        if sweep.options.json:
            show_json(sweep_document(sweep))
        else:
            show(sweep_lines(sweep))
