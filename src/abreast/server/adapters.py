"""The LoRA adapters that a server offers as models, and vLLM's routes to load and unload one."""

from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from fastapi import Depends, FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from abreast.core.errors import brief
from abreast.core.notices import notice
from abreast.runner.adapters import Adapter
from abreast.server.errors import ApiError
from abreast.server.protocol import Body

if TYPE_CHECKING:
    from abreast.server.service import Service

_MOST_ADAPTERS = 1024


class ServedAdapter(NamedTuple):
    adapter: Adapter
    path: str
    parent: str


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_int_id: int | None = None


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False


def add_adapter_routes(app: FastAPI, service: "Service") -> None:
    """A request that is open keeps the adapter that it began with."""
    allowed = bool(service.config.allow_runtime_lora_updating)

    async def check_allowed() -> None:
        if not allowed:
            fix = "Start the server with --enable-lora and --allow-runtime-lora-updating."
            raise ApiError(f"The routes that load and unload adapters are off. {fix}", status=404)

    def check_name(body: LoadBody) -> None:
        name = body.lora_name
        if name in service.names:
            raise ApiError(f"{brief(name)} is the name of the base model. Choose another.", "lora_name")
        if name in service.adapters and not body.load_inplace:
            raise ApiError(f"The adapter {brief(name)} is already loaded. Unload it, or set load_inplace.", "lora_name")
        if name not in service.adapters and len(service.adapters) >= _MOST_ADAPTERS:
            raise ApiError(f"{_MOST_ADAPTERS} adapters are loaded, which is the most. Unload one.", "lora_name")

    how: dict[str, Any] = {"include_in_schema": allowed, "dependencies": [Depends(check_allowed)]}
    how["response_class"] = PlainTextResponse

    @app.post("/v1/load_lora_adapter", **how)
    async def load_lora_adapter(body: LoadBody) -> Response:
        """Its memory is the plan's own, and not the request's."""
        check_name(body)
        adapter = await service.prepare(lambda: service.engine.adapters.open(body.lora_path), "lora_path")
        check_name(body)  # another request may have taken it meanwhile
        service.adapters[body.lora_name] = ServedAdapter(adapter, body.lora_path, service.names[0])
        notice(f"the adapter {brief(body.lora_name)} is loaded, from {adapter.folder}.")
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter", **how)
    async def unload_lora_adapter(body: UnloadBody) -> Response:
        if service.adapters.pop(body.lora_name, None) is None:
            message = f"There is no adapter {brief(body.lora_name)} here. See /v1/models."
            raise ApiError(message, "lora_name", 404, "model_not_found")
        notice(f"the adapter {brief(body.lora_name)} is unloaded.")
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
