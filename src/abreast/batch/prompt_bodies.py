"""Hands a line of ``abreast generate`` to the server's code, as the body of a chat or of a completion."""

from collections.abc import Mapping
from typing import Any

from abreast.api.beam_params import MAX_BEAMS
from abreast.api.sampling_params import SamplingParams
from abreast.batch.defaults import temperature
from abreast.batch.jobs import Body, with_stable_call_ids
from abreast.batch.lines import Json
from abreast.batch.prompt_file import conversation, sampling_fields, server_fields
from abreast.core.errors import RequestError
from abreast.engine.async_llm import AsyncLLM
from abreast.server import sampling
from abreast.server.errors import validated
from abreast.server.protocol import ChatBody, CompletionBody
from abreast.server.replies import Job
from abreast.server.service import Service
from abreast.server.settings import ServerConfig

_ANY_SERVER = ServerConfig(dyn_max_beam_size=MAX_BEAMS)
_LIMITED_BY_SERVER = ("n", "stop", "stop_token_ids", "bad_words")
"""A line may have as many of these as one without the server's fields."""


def service_over(llm: AsyncLLM, options: Mapping[str, Any]) -> Service:
    service = Service(llm, ServerConfig(dyn_max_beam_size=MAX_BEAMS, **options), [llm._engine.config.model])
    service.engine_thread.on_step = None  # its metrics would meet requests that it did not start
    return service


def check_line(fields: Json, flags: Mapping[str, Any], raw: bool) -> None:
    """As far as that is possible without the model."""
    body = body_of(fields, conversation(fields, not raw, None), flags, {})
    SamplingParams(**{key: value for key, value in sampling_fields(fields).items() if key in (body.model_extra or ())})
    constraint = sampling.constraint(body)
    more: Json = {"structured_outputs": constraint and constraint[1]}
    more["logprobs"] = body.top_logprobs if isinstance(body, ChatBody) else body.logprobs
    if body.echo and body.max_tokens == 0:
        more["prompt_logprobs"] = 0
    sampling.beam_search(body, sampling.sampling_params(body, {"max_tokens": None}, _ANY_SERVER, **more), _ANY_SERVER)


def body_of(
    fields: Json, messages: list[Any] | None, flags: Mapping[str, Any], model_defaults: Mapping[str, Any]
) -> Body:
    """What the line leaves out has the command's defaults, and not the server's."""
    chosen = {**flags, **sampling_fields(fields)}
    given = {"max_tokens": None, **chosen, **server_fields(fields), "temperature": temperature(model_defaults, chosen)}
    # A line may count its logprobs as SamplingParams and a completion do, or ask for them as a chat does.
    logprobs, top = given.pop("logprobs", None), given.pop("top_logprobs", None)
    if top is None and logprobs is not False:
        top = 0 if logprobs is True else logprobs
    if messages is not None:
        asked = top is not None and logprobs is not False
        return _validated(ChatBody, given | {"messages": messages, "logprobs": asked, "top_logprobs": top})
    prompt = fields.get("prompt") or [fields["prompt_token_ids"]]
    return _validated(CompletionBody, given | {"prompt": prompt, "logprobs": top})


def _validated(kind: type[Body], given: Json) -> Body:
    own = {name: given[name] for name in _LIMITED_BY_SERVER if name in given}
    try:
        params = SamplingParams(**own)
    except RequestError:  # the server may still take them, as it does an empty stop
        return validated(kind, given)
    body = validated(kind, {name: value for name, value in given.items() if name not in own})
    return body.model_copy(update={name: getattr(params, name) for name in own})


def reply_fields(job: Job, name: str) -> list[Json]:
    """For each choice of a finished job, the fields in which the server's reply differs from the generated text.

    There are none unless the line asks for a reply in parts, so other text keeps its <think> block.
    """
    body = job.body
    in_parts = isinstance(body, ChatBody) and (body.tools or body.include_reasoning is not None)
    if not (in_parts or body.echo or sampling.constraint(body)):
        return []
    choices = (it.format(update._replace(records=None)) for it in job.formatters if (update := it.cursor.read()))
    return [_fields_of(with_stable_call_ids(choice, name)) for choice in choices]


def _fields_of(choice: Json) -> Json:
    if "message" not in choice:
        return {"text": choice["text"]}
    message = choice["message"]
    parts = {key: message[key] for key in ("reasoning_content", "tool_calls") if key in message}
    return {"text": message["content"] or "", "finish_reason": choice["finish_reason"], **parts}
