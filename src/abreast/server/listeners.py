"""The socket that the server listens on. It is tried before the model loads, and listens only afterwards."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
import sys
from collections.abc import Callable, Iterator

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.distributed.network import show
from abreast.server.settings import ServerConfig

Listen = Callable[[], socket.socket]


def reserve(config: ServerConfig) -> contextlib.AbstractContextManager[Listen]:
    """Refuses an address that cannot work. Gives the function that starts to listen."""
    return _unix(os.path.expanduser(config.uds)) if config.uds else _tcp(config)


def bind(config: ServerConfig) -> socket.socket:
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {config.host} is not known here. Give 127.0.0.1, 0.0.0.0 or an address.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family, kind, protocol)
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(config, error) from None
    return listener


@contextlib.contextmanager
def _tcp(config: ServerConfig) -> Iterator[Listen]:
    def listen() -> socket.socket:
        try:
            listener.listen(socket.SOMAXCONN)
        except OSError as error:  # another program took the port while the model loaded
            raise _cannot_listen(config, error) from None
        host, port, *_ = listener.getsockname()
        url = f"{'https' if config.ssl_certfile else 'http'}://{show((host, port))}"
        if not (config.api_key or ipaddress.ip_address(host.partition("%")[0]).is_loopback):
            notice("anyone who can reach this machine can use the server.", "Give it an --api-key.")
        notice(f"serving at {url}/v1, with a chat page at {url}/")
        return listener

    with bind(config) as listener:
        yield listen


def _cannot_listen(config: ServerConfig, error: OSError) -> ConfigError:
    fix = "End the program that has it, or give another --port" if error.errno == errno.EADDRINUSE else None
    return ConfigError(
        f"The server cannot listen on {show((config.host, config.port))} ({error.strerror}). "
        f"{fix or 'Give a --host that this machine has, and a --port above 1023'}."
    )


@contextlib.contextmanager
def _unix(path: str) -> Iterator[Listen]:
    """The file is not held while the model loads, since another server would take it for stale until it listens."""
    if not hasattr(socket, "AF_UNIX"):
        raise ConfigError("This system has no Unix domain sockets. Use --host and --port in place of --uds.")
    _bind_unix(path).close()
    _remove_if_stale(path)

    def listen() -> socket.socket:
        stack.callback(_remove_if_stale, path)  # by then, the next server may have the path
        listener = stack.enter_context(_bind_unix(path))
        listener.listen(socket.SOMAXCONN)
        notice(f"serving at the Unix socket {path}")
        return listener

    with contextlib.ExitStack() as stack:
        yield listen


def _bind_unix(path: str) -> socket.socket:
    _remove_if_stale(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
    except OSError as error:
        listener.close()
        if error.errno in (None, errno.ENAMETOOLONG):  # Python's own check of the length sets no number
            why = f"the path has {len(os.fsencode(path))} bytes, and the limit is about 100. Give a shorter one"
        elif error.errno != errno.EADDRINUSE:
            why = f"{error.strerror}. Give a path in a folder that exists, and that this user may write to"
        elif _is_socket(path):
            why = "another program or user has that socket. End the program, or give another path"
        else:
            why = "it exists, and is not a socket. Remove it, or give another path"
        raise ConfigError(f"The server cannot listen on --uds {path}: {why}.") from None
    return listener


def _is_socket(path: str) -> bool:
    return os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode)


def _remove_if_stale(path: str) -> None:
    """Only a socket on which nothing listens, as a server leaves behind when it is killed."""
    if _is_socket(path):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.setblocking(False)
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)
