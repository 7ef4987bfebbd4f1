"""Reading the TOML file."""

import os
import tomllib

from msgspec import Struct

from tracer import limits
from tracer.config.layer import Layer, parse_layer
from tracer.errors import UsageError

DEFAULT_PATH = b"/etc/meshtrace.toml"


class ConfigFile(Struct, frozen=True):
    path: bytes
    content: bytes

    def parse(self) -> Layer:
        name = os.fsdecode(self.path)
        try:
            text = self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = self.content.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{name} is not UTF-8 (line {line})", "save it as UTF-8") from None
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise UsageError(
                f"{name} has NUL bytes (line {line}), as a power cut or UTF-16 leaves",
                "restore the lost text and save it as UTF-8",
            )
        try:
            values = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(
                f"{name} is not valid TOML: {error}",
                'mend that line: text and durations need straight quotes, as in budget = "45m"',
            ) from None
        if "\\x00" in repr(values).replace("\\\\", ""):
            raise UsageError(f"{name} has a NUL character in a value", "remove the \\u0000")
        return parse_layer(values, lambda key: f"{key} in {name}")


def read_config(named: str | None) -> ConfigFile | None:
    path = DEFAULT_PATH if named is None else os.path.abspath(os.fsencode(named))
    try:
        with open(path, "rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        if named is None and isinstance(error, FileNotFoundError):
            return None
        raise UsageError(
            f"cannot read the config file {os.fsdecode(path)} ({error.strerror})",
            "check its path and mode, or name another with --config",
        ) from None
    if len(content) > limits.CONFIG_BYTES:
        raise UsageError(
            f"{os.fsdecode(path)} is over {limits.CONFIG_BYTES // limits.MIB} MiB",
            "name the TOML file with --config",
        )
    return ConfigFile(path, content)
