"""Starts the server. Settings are checked before the model loads, and it listens only once a step has run."""

import contextlib
import errno
import gc
import importlib
import inspect
import ipaddress
import os
import signal
import socket
import ssl
import sys
from collections.abc import Sequence
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from abreast.core.errors import ConfigError, one_line
from abreast.core.notices import notice
from abreast.distributed.network import show
from abreast.server.connections import bounded_protocol
from abreast.server.guard import Guard
from abreast.server.models import Models, start_models
from abreast.server.routes import build_app
from abreast.server.served import ServedModel
from abreast.server.settings import ServerConfig
from abreast.system import allocator

_SWITCH_SECONDS = 0.001
"""The engine's thread needs the GIL between native calls. Python's default would keep it waiting five times as long."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than that of clients and load balancers, which otherwise send on a connection that has just been closed."""


def serve(served: Sequence[ServedModel]) -> None:
    options, config = served[0]
    middleware = [_imported(path) for path in config.middleware or ()]
    _check_tls(config)
    with contextlib.ExitStack() as stack:
        listener = socket.socket() if options.node_rank else stack.enter_context(bind(config))
        if options.max_memory is not None:
            allocator.keep_little()
        server = web_server(start_models(served, stack), middleware)
        _listen(listener, config)
        gc.collect()
        gc.freeze()  # the budget collects garbage often, and need not look through all that is loaded
        sys.setswitchinterval(_SWITCH_SECONDS)
        # uvicorn finishes open requests on these signals, and then raises them again.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])


def web_server(models: Models, middleware: Sequence[Any] = ()) -> uvicorn.Server:
    config, budget, inner = models.first.config, models.first.budget, build_app(models)
    for each in middleware:
        inner.add_middleware(each) if inspect.isclass(each) else inner.middleware("http")(each)  # type: ignore[arg-type]
    app: ASGIApp = Guard(inner, config, budget)
    if config.allowed_origins:
        methods, headers = config.allowed_methods or ["*"], config.allowed_headers or ["*"]
        app = CORSMiddleware(app, config.allowed_origins, methods, headers, config.allow_credentials)
    options: dict[str, Any] = {name: value for name, value in vars(config).items() if name.startswith("ssl_")}
    options |= {"log_level": config.uvicorn_log_level, "access_log": not config.disable_uvicorn_access_log}
    options |= {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": config.drain_seconds}
    return uvicorn.Server(uvicorn.Config(app, ws="none", http=bounded_protocol(budget.capacity), **options))


def _imported(path: str) -> Any:
    module, _, name = path.replace(":", ".").rpartition(".")
    sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:  # the module is the user's, and can raise anything
        raise ConfigError(
            f"--middleware {path} cannot be imported ({type(error).__name__}: {one_line(error)}). Give module.name, of "
            "a module that is installed or in the current folder."
        ) from None
    finally:
        sys.path.pop()
    if not (inspect.isclass(found) or inspect.iscoroutinefunction(found)):
        raise ConfigError(f"--middleware {path} is neither a class nor an async function. Name one of those.")
    return found


def _check_tls(config: ServerConfig) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if config.ssl_certfile:
            context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        files = ", ".join(filter(None, (config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs)))
        raise ConfigError(
            f"HTTPS cannot be set up from {files} ({one_line(error)}). Give a certificate and its key, without a "
            "password, as PEM files."
        ) from None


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


def _listen(listener: socket.socket, config: ServerConfig) -> None:
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:  # another program took the port while the model loaded
        raise _cannot_listen(config, error) from None
    host, port, *_ = listener.getsockname()
    url = f"{'https' if config.ssl_certfile else 'http'}://{show((host, port))}"
    if not (config.api_key or ipaddress.ip_address(host.partition("%")[0]).is_loopback):
        notice("anyone who can reach this machine can use the server.", "Give it an --api-key.")
    notice(f"serving at {url}/v1, with a chat page at {url}/")


def _cannot_listen(config: ServerConfig, error: OSError) -> ConfigError:
    fix = "End the program that has it, or give another --port" if error.errno == errno.EADDRINUSE else None
    return ConfigError(
        f"The server cannot listen on {show((config.host, config.port))} ({error.strerror}). "
        f"{fix or 'Give a --host that this machine has, and a --port above 1023'}."
    )
