"""The served models, as OpenAI's, Anthropic's and Ollama's APIs describe them."""

import hashlib
import time
from collections.abc import Iterator

from abreast.server.models import Models
from abreast.server.ollama import timestamp
from abreast.server.protocol import Json, ModelBody
from abreast.server.service import Service
from abreast.text.chat.request import Chat

OLLAMA_VERSION = "0.13.0"
"""Of the API. Clients ask for it to learn which fields they may use."""
_STARTED = int(time.time())
_SINCE = timestamp(_STARTED)
_NEVER = "2262-01-01T00:00:00Z"


class ShowBody(ModelBody):
    name: str | None = None
    verbose: bool | None = None


def named(models: Models) -> Iterator[tuple[str, Service]]:
    return ((name, it) for it in models.services for name in (*it.names, *it.adapters))


def card(name: str, service: Service, for_anthropic: bool) -> Json:
    engine, served = service.engine, service.adapters.get(name)
    context = engine.plan.limits.context
    fields = {"id": name, "object": "model", "created": _STARTED, "owned_by": "abreast", "root": engine.config.model}
    fields |= {"max_model_len": context, "generation_defaults": engine.model.defaults.sampling}
    fields |= {"task": engine.model.task} | ({"root": served.path, "parent": served.parent} if served else {})
    anthropic = {"type": "model", "display_name": name, "created_at": _SINCE, "max_input_tokens": context}
    return fields | anthropic if for_anthropic else fields


def cards(models: Models, for_anthropic: bool) -> Json:
    data = [card(name, service, for_anthropic) for name, service in named(models)]
    paging = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]} if for_anthropic else {}
    return {"object": "list", "data": data, **paging}


def _parameters(service: Service) -> int:
    return sum(len(it.rows) * (it.columns or 1) for it in set(service.engine.model.program.weights()))


def _details(service: Service) -> Json:
    model, config = service.engine.model, service.engine.config
    count = _parameters(service)
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    form = "gguf" if not model.checkpoint.path.is_dir() else "safetensors"
    family = {"family": model.family, "families": [model.family], "parent_model": ""}
    return {"format": form, **family, "parameter_size": size, "quantization_level": (config.quantization or "").upper()}


def _entry(name: str, service: Service, size: int) -> Json:
    """The digest is of the model's place, since its files are not read for one."""
    digest = hashlib.sha256(f"{name} {service.engine.model.checkpoint.path}".encode(errors="replace")).hexdigest()
    return {"name": name, "model": name, "size": size, "digest": digest, "details": _details(service)}


def tags(models: Models) -> Json:
    entries = (_entry(name, it, sum(it.engine.plan.weights)) for name, it in named(models))
    return {"models": [entry | {"modified_at": _SINCE} for entry in entries]}


def running(models: Models) -> Json:
    """A model leaves only to make room, and never after some time."""
    entries = []
    for service in filter(models.is_loaded, models.services):
        plan = service.engine.plan
        size = sum(plan.on_device(range(len(plan.weights))).values())
        more = {"size_vram": 0 if service.engine.executor.info.summary.startswith("cpu") else size}
        more["context_length"] = plan.limits.context
        entries.append(_entry(service.names[0], service, size) | more | {"expires_at": _NEVER})
    return {"models": entries}


def show(service: Service) -> Json:
    """Not for the event loop, since it may render the template."""
    model, template = service.engine.model, None
    capabilities = [{"generate": "completion", "embed": "embedding", "rerank": "rerank"}[model.task]]
    if model.task == "generate" and model.tokenizer and not model.tokenizer.templates.fault:
        parsers = {"tool_parser": service.config.tool_call_parser, "reasoning_parser": service.config.reasoning_parser}
        style = service.engine.admission.chats.style(Chat([], [{"name": "any"}], **parsers))  # type: ignore[arg-type]
        capabilities += [name for name, has in (("tools", style.form.calls), ("thinking", style.reasons)) if has]
        template = model.tokenizer.chat_template
    info = {"general.architecture": model.family, "general.parameter_count": _parameters(service)}
    info[f"{model.family}.context_length"] = service.engine.plan.limits.context
    info |= {f"{model.family}.embedding_length": model.embedding_size} if model.task == "embed" else {}
    parameters = "\n".join(f"{name} {value}" for name, value in model.defaults.sampling.items())
    fields = {"modelfile": "", "parameters": parameters, "template": template or "", "modified_at": _SINCE}
    return fields | {"details": _details(service), "model_info": info, "capabilities": capabilities}
