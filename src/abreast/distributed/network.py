"""Addresses, ports and interfaces."""

import ipaddress
import os
import socket

import psutil

from abreast.core.errors import ConfigError
from abreast.system.polling import attempts

LOOPBACK = "127.0.0.1"
Address = tuple[str, int]


def show(address: Address) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def interfaces() -> dict[str, list[str]]:
    families = socket.AF_INET, socket.AF_INET6
    return {
        name: [each.address.partition("%")[0] for each in addresses if each.family in families]
        for name, addresses in psutil.net_if_addrs().items()
    }


def interface_of(host: str) -> str | None:
    host = LOOPBACK if host.startswith("127.") else host
    return next((name for name, addresses in interfaces().items() if host in addresses), None)


def chosen_interface(variable: str) -> str | None:
    """The value of GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME, checked: those libraries hang on a wrong one."""
    value = os.environ.get(variable)
    if not value:
        return None
    real = {name: addresses for name, addresses in interfaces().items() if addresses}
    if variable.startswith("NCCL"):  # prefixes; = asks for whole names, and ^ excludes
        names, exact = tuple(value.lstrip("^=").split(",")), value.lstrip("^").startswith("=")
        works = any((name in names if exact else name.startswith(names)) != value.startswith("^") for name in real)
    else:
        works = all(name in real for name in value.split(","))
    if not works:
        listed = ", ".join(f"{name} ({addresses[0]})" for name, addresses in real.items())
        raise ConfigError(
            f"{variable}={value} names no network interface of {socket.gethostname()}, which has {listed}. "
            "Set it to one of those, or unset it."
        )
    return value


def _resolve(address: Address) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"The host name {address[0]!r} is not known here. Give an IP address instead.") from None
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(where[0])


def listen(address: Address) -> socket.socket:
    family, host = _resolve(address)
    # Many systems resolve their own name to loopback, where other hosts cannot reach them.
    loopback_alias = ipaddress.ip_address(host).is_loopback and address[0] not in (host, "localhost")
    try:
        return socket.create_server(("" if loopback_alias else host, address[1]), family=family)
    except OSError as error:
        own = ", ".join(each for addresses in interfaces().values() for each in addresses[:1])
        raise ConfigError(
            f"{socket.gethostname()} cannot listen on {show(address)} ({os.strerror(error.errno or 0)}). "
            f"Give a free port, on one of this host's addresses: {own}."
        ) from None


def connect(address: Address, timeout: float) -> socket.socket:
    """Tries until something listens there. Raises the last OSError when the time is up."""
    _, host = _resolve(address)
    for waited in attempts(timeout, 0.1):
        try:
            connection = socket.create_connection((host, address[1]), max(0.1, timeout - waited))
            connection.settimeout(None)
            return connection
        except OSError as error:
            failure = error
    raise failure


def address_towards(host: str) -> str:
    """This machine's own address on the way to a host. Nothing is sent."""
    family, found = _resolve((host, 9))
    with socket.socket(family, socket.SOCK_DGRAM) as udp:
        udp.connect((found, 9))
        return str(udp.getsockname()[0])
