"""Every Python process of an example loads this. It listens only on loopback, and reaches only the test's servers."""

import os
import sys

LOOPBACK = ("127.0.0.1", "localhost", "::1")


def refuses(event, arguments, ports):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        return arguments[0] not in (*LOOPBACK, b"127.0.0.1")
    if event not in ("socket.bind", "socket.connect", "socket.sendto"):
        return False
    address = arguments[1]
    if not isinstance(address, tuple):  # a Unix socket, which must be in the example's folder
        return os.path.dirname(os.path.abspath(os.fsdecode(address))) != os.getcwd()
    if address[0] not in LOOPBACK:
        return True
    return address[1] not in ([0, *ports] if event == "socket.bind" else ports)


def _audit(event, arguments):
    if event.startswith("socket.") and refuses(event, arguments, PORTS):
        raise PermissionError(f"An example may not call {event} with {arguments}.")


if __name__ == "sitecustomize":
    PORTS = [int(port) for port in os.environ["EXAMPLE_PORTS"].split()]
    if "MASTER_PORT" in os.environ:  # the free port that `abreast launch` has found for its ranks
        PORTS.append(int(os.environ["MASTER_PORT"]))
    sys.addaudithook(_audit)
