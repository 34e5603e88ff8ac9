"""The tools of the Responses API, as the plain functions that a model is shown."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from abreast.core.errors import brief
from abreast.server.errors import ApiError
from abreast.server.protocol import Body, Json
from abreast.server.settings import MAX_TOOLS

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InnerTool(Body):
    type: str
    name: str | None = Field(None, min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(InnerTool):
    tools: list[InnerTool] | None = Field(None, max_length=MAX_TOOLS)
    """Of a namespace."""


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Tools:
    """Those that OpenAI would run itself are left out, since Codex always offers one. Alone, they are refused."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.functions: list[Json] = []
        self.left_out: list[str] = []
        self._items: dict[str, Json] = {}
        for tool in tools:
            for inner in tool.tools or () if tool.type == "namespace" else (tool,):
                self._add(inner, tool.name if tool.type == "namespace" else None)
        if self.left_out and not self.functions:
            raise ApiError(f"The server runs no tool such as {brief(self.left_out[0])}. Give only functions.", "tools")

    def _add(self, tool: InnerTool, namespace: str | None) -> None:
        if tool.type not in ("function", "custom"):
            self.left_out.append(tool.type)
            return
        if not tool.name:
            raise ApiError("A tool has no name. Add it.", "tools")
        name, is_custom = flat_name(namespace, tool.name), tool.type == "custom"
        function = {"name": name, "description": tool.description, "strict": tool.strict}
        self.functions.append({"function": function | {"parameters": _FREE_TEXT if is_custom else tool.parameters}})
        item = {"type": "custom_tool_call" if is_custom else "function_call", "name": tool.name}
        self._items[name] = item | ({"namespace": namespace} if namespace else {})

    def item(self, name: str) -> Json:
        """How a call of that function is named to the client."""
        return self._items.get(name, {"type": "function_call", "name": name})
