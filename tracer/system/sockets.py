"""Socket addresses as text."""

import socket
import sys


def address_text(sockaddr: bytes) -> bytes | None:
    """HOST:PORT, a socket's path, or @NAME for an abstract one. None for other families."""
    family, port = int.from_bytes(sockaddr[:2], sys.byteorder), int.from_bytes(sockaddr[2:4])
    if family == socket.AF_INET and len(sockaddr) >= 8:
        return f"{socket.inet_ntop(family, sockaddr[4:8])}:{port}".encode()
    if family == socket.AF_INET6 and len(sockaddr) >= 24:
        return f"[{socket.inet_ntop(family, sockaddr[8:24])}]:{port}".encode()
    if family == socket.AF_UNIX and (path := sockaddr[2:]):
        return path.partition(b"\0")[0] or b"@" + path[1:].rstrip(b"\0")
    return None
