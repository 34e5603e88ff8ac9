"""Starts the server. Settings are checked before the model loads, and it listens only once a step has run."""

import contextlib
import gc
import importlib
import inspect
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
from abreast.server.access import ID_HEADER, Access
from abreast.server.connections import bounded_protocol
from abreast.server.guard import Guard
from abreast.server.listeners import reserve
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
        listen = socket.socket if options.node_rank else stack.enter_context(reserve(config))
        if options.max_memory is not None:
            allocator.keep_little()
        server = web_server(start_models(served, stack), middleware)
        gc.collect()
        gc.freeze()  # the budget collects garbage often, and need not look through all that is loaded
        sys.setswitchinterval(_SWITCH_SECONDS)
        # uvicorn finishes open requests on these signals, and then raises them again.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        server.run([listen()])


def web_server(models: Models, middleware: Sequence[Any] = ()) -> uvicorn.Server:
    config, budget, inner = models.first.config, models.first.budget, build_app(models)
    for each in middleware:
        inner.add_middleware(each) if inspect.isclass(each) else inner.middleware("http")(each)  # type: ignore[arg-type]
    app: ASGIApp = Guard(inner, config, budget)
    if config.allowed_origins:
        methods, headers = config.allowed_methods or ["*"], config.allowed_headers or ["*"]
        app = CORSMiddleware(
            app, config.allowed_origins, methods, headers, config.allow_credentials, expose_headers=[ID_HEADER]
        )
    app = Access(app, inner.routes, config, models.first.metrics.registry)

    async def log_stats() -> None:
        """A period that ends after its last step would otherwise wait for the next request."""
        for service in models.services:
            if service.metrics.stats_line:
                service.metrics.stats_line.log_if_due()

    options: dict[str, Any] = {name: value for name, value in vars(config).items() if name.startswith("ssl_")}
    options |= {"log_level": config.uvicorn_log_level, "log_config": None, "access_log": False}
    options |= {"callback_notify": log_stats, "timeout_notify": 0}  # uvicorn then calls it every second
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
