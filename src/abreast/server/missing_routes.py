"""What to use in place of a route that the server lacks."""

import re
from collections.abc import Collection

_BATCH = "The server stores no files and runs no batches. Use `abreast run-batch`."
_OPERATOR = "Only the operator chooses the models: `abreast serve A B`. /api/tags lists them."
_INSTEAD = {
    r"/v1/(audio|images|videos|realtime)": "The models read and write only text. Use /v1/chat/completions.",
    r"/v1/(files|uploads|batches|messages/batches)": _BATCH,
    r"/v1/(assistants|threads|conversations|responses/)": "Use /v1/responses, with previous_response_id.",
    r"/v1/vector_stores": "The server stores no documents. Use /v1/embeddings, with a vector store of your own.",
    r"/v1/fine[_-]tun": "The server trains nothing. Serve an adapter with --lora-modules.",
    r"(/v1)?/(moderations|classify)": "Use /v1/chat/completions with a guard model, or /score with a reranker.",
    r"(/v1|/v2)?/(embed|pooling)$": "Use /v1/embeddings.",
    r"(/v1)?/(complete|completion|generate|generate_stream|infill|edits)$": "Use /v1/completions.",
    r"/api/(pull|push|create|copy|delete|blobs)": _OPERATOR,
    r"/v1(beta)?/models/.+:|/openai/deployments": "Use an OpenAI client, with a base_url that ends in /v1.",
    r"/(docs|redoc)$": "The routes are described at /openapi.json.",
}


def hint_for(path: str, routes: Collection[str]) -> str:
    """A route under another prefix means that the client's base URL is wrong. Anything else does not."""
    endings = [path[found.start() :] for found in re.finditer("/", path[:256])]
    for route in (it for ending in endings for it in (ending, f"/v1{ending}") if it in routes and it != "/"):
        if route.startswith("/v1/messages"):
            return f"Use {route}. An Anthropic client's base_url has no /v1."
        if route.startswith("/api/"):
            return f"Use {route}. An Ollama client's host has no path."
        if hint := _instead(path):
            return hint
        return f"Use {route}." + (" An OpenAI client's base_url ends in /v1." if route.startswith("/v1/") else "")
    return _instead(path) or "/openapi.json lists the routes that there are."


def _instead(path: str) -> str | None:
    return next((hint for pattern, hint in _INSTEAD.items() if re.match(pattern, path)), None)
