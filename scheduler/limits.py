"""Time limits that grow for slow tools and give up on hung ones."""

from scheduler.state import Record, Settings, Tool


def limit_of(tool: Tool, record: Record, settings: Settings) -> float:
    if record.limit is None:
        return tool.timeout
    return max(tool.timeout, min(record.limit, settings.max_timeout))


def after_run(
    tool: Tool, record: Record, settings: Settings, timed_out: bool
) -> tuple[float | None, bool]:
    """The record's next `limit` and `hangs`."""
    if not timed_out:
        return record.limit, False
    if record.hangs or tool.timeout >= settings.max_timeout:
        return record.limit, record.hangs
    used = limit_of(tool, record, settings)
    if used >= settings.max_timeout:
        return None, True
    return min(2 * used, settings.max_timeout), False
