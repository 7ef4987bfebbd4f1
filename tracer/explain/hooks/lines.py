"""Loaded by every Python 3.8 or later as sitecustomize, from a folder that is put on PYTHONPATH.

It appends a record to the trace before each line, and before each call that changes a file or
starts a process. tracer/explain/trace.py describes the records. It loads no module from disk that
Python has not loaded already.
"""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_TRACE = os.path.join(os.path.dirname(_FOLDER), "trace")
_LIBRARY = os.path.dirname(os.__file__) + "/"
_LOGGING, _THREADING = _LIBRARY + "logging/__init__.py", _LIBRARY + "threading.py"
_LINES = 200_000  # Each costs time, and only the list of slow lines needs them.
_DEPTH, _LINKS = 200, 40
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_STARTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork", "os.forkpty"}
# Which arguments of each audit event are paths.
_PATHS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.utime", "os.chmod", "os.chown"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
# Taken now, since a test may replace these with mocks, or freeze the clock.
_open, _write, _close, _getpid, _now = os.open, os.write, os.close, os.getpid, time.time_ns
_readlink, _getcwd, _encode, _decode = os.readlink, os.getcwd, os.fsencode, os.fsdecode
# A whole project's run must not be slowed, and the calls alone give its writes their lines.
_lines_left = _LINES // 100 if os.path.exists(_FOLDER + "/brief") else _LINES
_TEST_VARIABLE = "PYTEST_CURRENT_TEST"
_test = os.environ.get(_TEST_VARIABLE, "")  # such as "tests/test_a.py::test_b (call)"
# `depth` needs each stack only once, but from every thread, and must know of each gap.
_FOR_DEPTH = os.path.exists(_FOLDER + "/depth")
_recorded: set[tuple[object, ...]] = set()


def _is_shown(file: str) -> bool:
    if file.startswith(_LIBRARY):
        return "-packages/" in file
    return not file.startswith(("<", _FOLDER))


def _record(kind: str, name: str, frame: FrameType | None) -> None:
    global _lines_left
    files: list[str] = []
    functions, lines = [], []
    while frame and len(files) < _DEPTH:
        if _is_shown(frame.f_code.co_filename):
            files.append(frame.f_code.co_filename)
            functions.append(frame.f_code.co_name)
            lines.append(str(frame.f_lineno or 0))
        frame = frame.f_back
    if _FOR_DEPTH:
        if (key := (kind, name, *files, *lines)) in _recorded:
            return
        _recorded.add(key)
    _lines_left -= kind == "python"
    folder = "" if all(file[:1] == "/" for file in files) else _getcwd()
    context = str(_thread.get_ident()) + (" " + _test.rpartition(" (")[0]) * (kind != "python")
    head = ["", kind, str(_now() // 1000), str(_getpid()), context, folder, name]
    trace = _open(_TRACE, os.O_WRONLY | os.O_APPEND)
    try:
        _write(trace, _encode("\0".join([*head, *files, *functions, *lines, "\n"])))
    finally:
        _close(trace)


def _name_of(path: str | bytes, follows_links: bool) -> str:
    """The last part of the file's path."""
    name = _decode(path).rstrip("/")
    for _ in range(_LINKS if follows_links else 0):
        try:
            target = _readlink(name).rstrip("/")
        except OSError as error:
            _reraise_test_error(error)
            break
        name = target if target[:1] == "/" else name[: name.rfind("/") + 1] + target
    return name.rpartition("/")[2]


def _names_in(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The files that the call is about to change. The empty name stands for a new process."""
    if event in _STARTS:
        return [""]
    if event == "sqlite3.connect":
        return [_name_of(_decode(arguments[0]).replace("file:", "", 1).partition("?")[0], True)]
    if event == "open":
        return [_name_of(arguments[0], True)] if arguments[2] & _CHANGING else []
    return [_name_of(arguments[place], False) for place in _PATHS[event]]


def _reraise_test_error(error: Exception) -> None:
    """Our own errors must not reach the test, but those of its signal handlers must."""
    step = error.__traceback__
    while step:
        if step.tb_frame.f_globals.get("__name__") not in (__name__, "os"):
            raise error
        step = step.tb_next


def _note_gap(code: str, frame: FrameType | None) -> None:
    if _FOR_DEPTH:
        _record("gap", code, frame)


def _follow_call(frame: FrameType, file: str, function: str) -> None:
    """For `depth`: trace new threads, and note where traced code calls code that is not."""
    caller = frame.f_back
    if function == "start" and file == _THREADING:
        frame.f_globals["_trace_hook"] = _on_call
    elif caller and (caller.f_trace or caller.f_code.co_filename == "<string>"):
        if "-packages/" in file:
            _note_gap(file, caller)
        elif function == "<module>" and file.startswith("<"):
            _note_gap("a string, through `exec` or `eval`", None)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    global _test
    # A test may clear its environment, so only pytest's own last step ends it.
    if event == "os.putenv" and _decode(arguments[0]) == _TEST_VARIABLE:
        _test = _decode(arguments[1])
    elif event == "os.unsetenv" and _decode(arguments[0]) == _TEST_VARIABLE:
        _test = "" if _test.endswith("(teardown)") else _test
    if event == "sys.settrace" and sys._getframe(1).f_code.co_filename != _THREADING:
        _note_gap("what follows `sys.settrace`", None)
    is_open = event in ("open", "sqlite3.connect") and arguments[0] is not _TRACE
    if is_open or event in _PATHS or event in _STARTS:
        try:
            for name in _names_in(event, arguments):
                _record("call", name, sys._getframe(1))
        except Exception as error:  # A descriptor in place of a path ends here too.
            _reraise_test_error(error)


def _on_line(frame: FrameType, event: str, _argument: object) -> Any:
    try:
        if _lines_left <= 0:
            sys.settrace(None)
            _record("python", "", None)
            _note_gap("all after its first 200,000 lines", None)
        elif event != "return" or frame.f_back:
            _record("python", "", frame.f_back if event == "return" else frame)
    except Exception as error:
        _reraise_test_error(error)
    return _on_line


def _on_call(frame: FrameType, _event: str, _argument: object) -> Any:
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    try:
        if function == "emit" and file == _LOGGING:
            _record("log", _name_of(frame.f_locals["self"].baseFilename, True), frame)
        elif function == "spawnv_passfds":  # multiprocessing starts this with no audit event
            _record("call", "", frame)
        elif _FOR_DEPTH:
            _follow_call(frame, file, function)
    except Exception as error:
        _reraise_test_error(error)
    return _on_line if _is_shown(file) and "-packages/" not in file else None


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    sys.settrace(_on_call)
    sys.addaudithook(_audit)
    if _FOR_DEPTH:
        _record("python", "", None)  # to show that this process is traced
    # Go on to the module that this one has hidden. `site` expects an ImportError if there is none.
    _start.__dict__["module"] = sys.modules.pop(__name__)
    __import__(__name__)


_start()
