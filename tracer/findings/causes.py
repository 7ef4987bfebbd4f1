"""One helper that writes its log makes a forger of each caller. That is one cause."""

from collections.abc import Iterable
from typing import NamedTuple

from tracer.store.entries import Finding


class Cause(NamedTuple):
    author: bytes
    findings: list[Finding]

    @property
    def callers(self) -> list[bytes]:
        return sorted({finding.tool for finding in self.findings})

    @property
    def paths(self) -> list[bytes]:
        ranked = sorted(self.findings, key=lambda finding: (finding.rule.rank, finding.path))
        return list(dict.fromkeys(finding.path for finding in ranked))


def by_cause(findings: Iterable[Finding]) -> list[Cause]:
    """In the order in which each cause first appears."""
    groups: dict[bytes, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.author, []).append(finding)
    return [Cause(author, group) for author, group in groups.items()]
