"""Serves the files of the chat page."""

from pathlib import Path

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page_routes(app: FastAPI) -> None:
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in _STATIC.iterdir() if path.suffix in _TYPES}

    @app.get("/static/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name][0], headers=_PAGE_HEADERS, media_type=files[name][1])

    @app.get("/", include_in_schema=False)
    @app.head("/", include_in_schema=False)  # Ollama's command asks so whether a server is there
    async def page() -> Response:
        return await file("index.html")
