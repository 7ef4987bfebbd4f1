"""The eBPF backend with the probes that report all that a tree does, inside the watch or not."""

import ctypes
import os
import socket
import sys

from bpf.records import EffectRecord, RecordType, SignalRecord
from tracer.backends.ebpf import CONSTANTS, OPS, Ebpf, Hook
from tracer.events import Addressed, Changed, Event, FileId, MissedEffects, Settlement
from tracer.results import SentSignal
from tracer.system.sockets import address_text

_HOOKS = (
    Hook("sys_exit", "on_effect", is_required=True),
    Hook("signal_generate", "on_signal", is_required=True),
)


def effect_constants(ignored: FileId) -> dict[str, int]:
    """The probes' constants. `ignored` is the line trace, whose writes would flood the ring."""
    device = os.major(ignored.device) << 20 | os.minor(ignored.device)
    return CONSTANTS | {"TRACE_DEVICE": device, "TRACE_INODE": ignored.inode}


class EffectTracer(Ebpf):
    """A tracker that also reports effects. It slows every system call on the machine."""

    reports_effects = True

    def __init__(self, ignored: FileId) -> None:
        super().__init__(effect_constants(ignored), _HOOKS)

    def settle(self, tree: int) -> Settlement:
        settlement = super().settle(tree)
        if missed := self._probes.lost_effects() + self._probes.skipped("on_effect"):
            settlement.events.append(MissedEffects(missed))
        return settlement

    def _on_record(self, raw: bytes) -> list[Event]:
        if raw[0] == RecordType.SIGNAL:
            sent = SignalRecord.from_buffer_copy(raw)
            return [SentSignal(sent.pid, sent.comm, sent.signal)]
        if raw[0] not in (RecordType.CHANGE, RecordType.CONNECT, RecordType.BIND):
            return super()._on_record(raw)
        record, text = EffectRecord.from_buffer_copy(raw), raw[ctypes.sizeof(EffectRecord) :]
        if record.type == RecordType.CHANGE:
            return [_changed(record, text)]
        is_bound = record.type == RecordType.BIND
        if is_bound and int.from_bytes(text[:2], sys.byteorder) != socket.AF_UNIX:
            text = text[:2] + record.number.to_bytes(2) + text[4:]  # It may have asked for port 0.
        return [Addressed(address, is_bound)] if (address := address_text(text)) else []


def _changed(record: EffectRecord, text: bytes) -> Changed:
    given, *above = text.split(b"\0")[:-1]
    path, op = os.path.join(b"/", *reversed(above), given).rstrip(b"/"), OPS[record.op]
    assert op is not None
    return Changed(
        record.pid, record.at, op, path, record.number, record.opened, bool(record.is_new_name)
    )
