"""Durations as people type them: 2700, 45m, 1.5h, 1h30m."""

import re

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) *(ms|[dhms]) *")
_LONGEST = 3650 * _UNITS["d"]


class Seconds(float):
    @classmethod
    def parse(cls, value: object) -> "Seconds":
        text = str(value).strip().lower()
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif text and not _PART.sub("", text):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
        else:
            raise ValueError(f"'{value}' is not a duration such as 2700, 45m, 1.5h or 1h30m")
        if seconds > _LONGEST:
            raise ValueError(f"'{value}' is over ten years")
        return cls(seconds)
