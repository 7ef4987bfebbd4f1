"""The client: it has the service start a dry run, and stands in for that run until it ends.

Every protected run pays for its start, so it uses only modules that are built into Python 3.8 or
later. tracer/protect/request.py describes the conversation.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys
import time

MAGIC, READY, STARTED, DECLINED = b"meshtrace 1\n", b"R", b"S", b"D"
TOKEN_BYTES, LOST = 16, 125
_PATIENCE = 4.5  # seconds; with its own start, a test is held up for less than 5
_FOREVER = 1e6
MARKER, WHOLE_TREE = b"MESHTRACE_DECLINED", b"all"
_KEPT_SIGNALS = {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD}
_SIGNALS = _signal.valid_signals() - _KEPT_SIGNALS


def main(status: str, underscore: str, bash: str, script: str, *argv: str) -> None:
    """Go on from dry_run.bash. `status` is that bash's /proc/PID/status."""
    fields = dict(line.strip().partition(":\t")[::2] for line in status.split("\n"))
    # Python has changed these for itself.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT):
        if not int(fields["SigIgn"], 16) >> (number - 1) & 1:
            _signal.signal(number, _signal.SIG_DFL)
    words = [_encoded(word) for word in argv]
    command = _as_started(_encoded(bash), _encoded(fields["Name"]), _encoded(script), words)
    environment = {**first_environment(), b"_": _encoded(underscore)}
    declined = hand_over(*command, environment) or b"%d" % posix.getpid()
    posix.execve(*command, {**environment, MARKER: declined})


def hand_over_python(python: str, script: str) -> None:
    """Go on from sitecustomize.py. It returns if the script is to run in this process."""
    name, argv = _read("comm")[:-1], _read("cmdline").split(b"\0")[:-1]
    hand_over(*_as_started(_encoded(python), name, _encoded(script), argv), first_environment())


def first_environment() -> "dict[bytes, bytes]":
    """This process's environment, without the locale that Python may have added to it."""
    pairs = (pair.partition(b"=") for pair in _read("environ").split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _encoded(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


def _read(name: str) -> bytes:
    with open("/proc/self/" + name, "rb") as file:
        return file.read()


def _rename(name: bytes, command_line: bytes) -> "tuple[bytes, bytes]":
    """Change what `ps` shows of this process, and return what it showed."""
    before = _read("comm")[:-1], _read("cmdline")
    start, end = map(int, _read("stat").rpartition(b") ")[2].split()[45:47])
    with open("/proc/self/mem", "r+b", 0) as memory, open("/proc/self/comm", "r+b", 0) as comm:
        memory.seek(start)
        memory.write(command_line[: end - start - 1].ljust(end - start, b"\0"))
        comm.write(name)
    return before


def _as_started(
    interpreter: bytes, name: bytes, script: bytes, argv: "list[bytes]"
) -> "tuple[bytes, list[bytes]]":
    """The file and arguments that started this process. Its name tells if a #! line did that."""
    if script in argv[1:3] and name == script.rpartition(b"/")[2][:15]:
        return script, argv[argv.index(script, 1) :]
    return interpreter, argv


def hand_over(executable: bytes, argv: "list[bytes]", environment: "dict[bytes, bytes]") -> bytes:
    """Have the service run a command. Returns only if that has not started it.

    The result is WHOLE_TREE if the scripts that the command starts should not ask again.
    """
    if environment.get(MARKER) == WHOLE_TREE:
        return WHOLE_TREE
    inherited, service, mask, shown = [], None, None, None
    try:
        inherited = [each for each in map(int, posix.listdir("/proc/self/fd")) if _is_open(each)]
        service = _socket.socket(_socket.AF_UNIX)
        fields = [b",".join(b"%d" % each for each in inherited), b"%d" % len(argv), executable]
        fields += argv + [name + b"=" + value for name, value in environment.items()]
        token = _ask(service, environment[b"MESHTRACE_PROTECT"], b"\0".join(fields), inherited)
        # Signals wait until it is known which process is the test.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
        if len(token) == TOKEN_BYTES:
            # Or a test that looks for another instance of itself would find this process.
            shown = _rename(b"meshtrace", b"meshtrace protect")
            service.send(token, _socket.MSG_NOSIGNAL)
            _stand_in(service, inherited)
    except _socket.timeout:
        return WHOLE_TREE
    except (OSError, KeyError):
        pass
    finally:
        if service:
            service.close()
        if shown:
            _rename(*shown)
        if mask is not None:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return b""


def _is_open(descriptor: int) -> bool:
    try:
        return posix.get_inheritable(descriptor)
    except OSError:
        return False


def _ask(service: _socket.socket, folder: bytes, body: bytes, inherited: "list[int]") -> bytes:
    """Send the request, and return the answer. Raises OSError."""
    deadline = time.monotonic() + _PATIENCE
    service.settimeout(_PATIENCE)
    service.connect(folder + b"/socket")
    if any(service.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8]):
        raise PermissionError("it is not root's socket")
    # Descriptors that waited in a stopped service's queue would keep the caller's pipes open.
    if service.recv(1) != READY:
        return DECLINED
    here = posix.open(".", posix.O_PATH)
    try:
        rights = b"".join(each.to_bytes(4, sys.byteorder) for each in (here, *inherited))
        attached = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)]
        service.sendmsg([MAGIC + len(body).to_bytes(4, "big")], attached, _socket.MSG_NOSIGNAL)
    finally:
        posix.close(here)
    service.sendall(body, _socket.MSG_NOSIGNAL)
    service.settimeout(max(deadline - time.monotonic(), 0.01))
    return service.recv(TOKEN_BYTES)


def _stand_in(service: _socket.socket, inherited: "list[int]") -> None:
    """Pass signals on to the test, and end as it does. Returns only if it was not started."""
    service.settimeout(_FOREVER)
    if (answer := _receive(service, 1)) == DECLINED:
        return
    status = b""
    if answer == STARTED:
        # A reader sees the end of a pipe, and a lock is free, once the test has closed its copy.
        for descriptor in set(inherited) - {2}:
            posix.close(descriptor)
        _signal.set_wakeup_fd(service.fileno(), warn_on_full_buffer=False)
        for number in _SIGNALS:
            _signal.signal(number, _on_signal)
        _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)  # or passing one on could cause the next
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        status = _receive(service, 2)
    if len(status) != 2:
        try:
            posix.write(
                2, b"meshtrace: the service has ended this dry run; see `meshtrace status`\n"
            )
        finally:
            posix._exit(LOST)
    _end_with(int.from_bytes(status, "big", signed=True))


def _receive(service: _socket.socket, size: int) -> bytes:
    while True:
        try:
            return service.recv(size)
        except _socket.timeout:
            continue
        except OSError:
            return b""


def _on_signal(number: int, _frame: object) -> None:
    """Python has already written the signal's number to the service."""
    if number == _signal.SIGTSTP:
        posix.kill(posix.getpid(), _signal.SIGSTOP)


def _end_with(status: int) -> None:
    """A negative status is a signal."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status in _SIGNALS:
            _signal.signal(-status, _signal.SIG_DFL)
        posix.kill(posix.getpid(), -status)
    posix._exit(status if status >= 0 else 128 - status)
