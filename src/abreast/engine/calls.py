"""Blocking calls on an engine: a batch of prompts, or one stream. Leaving either early aborts what is still open."""

import dataclasses
from collections.abc import Generator, Sequence
from typing import Any

from abreast.api.beam_params import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
from abreast.api.lora import LoRARequest
from abreast.api.outputs import RequestOutput
from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import GenerationError, RequestError, brief
from abreast.core.notices import progress
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.engine.results import Footprint, must_be_compact
from abreast.options.kinds import MAPPING, TEXT
from abreast.scheduler.sequence import Flow
from abreast.text.chat.request import Chat
from abreast.text.messages import RESERVED_VARIABLES


def prepare(
    engine: Engine,
    prompts: Sequence[Any],
    params: Any,
    search: BeamSearchParams | None = None,
    lora_request: Any = None,
) -> tuple[list[Request], bool]:
    """Checks every prompt or ``Chat`` before any runs. Also says whether their logprobs must stay compact."""
    engine.check_open()
    admission = engine.admission
    admission.require("generate")
    if params is None:
        params = SamplingParams(**engine.model.defaults.sampling)
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(each)} sampling_params. Give one, or one each.")
    checked: dict[int, SamplingParams] = {}
    ready = []
    for index, (prompt, given) in enumerate(zip(prompts, each, strict=True)):
        try:
            if id(given) not in checked:
                checked[id(given)] = admission.check_params(given)
            ready.append(admission.ready(prompt, checked[id(given)], beams=search is not None))
        except RequestError as error:
            raise (error.within(f"Prompt {index}") if len(prompts) > 1 else error) from None
    footprints = (Footprint.of(len(it.ids), it.params, engine.plan.limits.context) for it in ready)
    compact = must_be_compact(footprints, engine.plan.results, strict=engine.config.max_memory is not None)
    requests = [admission.beam_request(one, search) if search else admission.request(*one) for one in ready]
    use_adapters(engine, requests, lora_request)
    return requests, compact


def use_adapters(engine: Engine, requests: Sequence[Request], given: Any) -> None:
    """From a call's ``lora_request``: None, one for all its prompts, or a list."""
    each = given if isinstance(given, list | tuple) else [given] * len(requests)
    if len(each) != len(requests):
        raise RequestError(f"There are {len(requests)} prompts but {len(each)} lora_request. Give one, or one each.")
    if wrong := [it for it in each if not isinstance(it, LoRARequest | None)]:
        raise RequestError(f"lora_request must be a LoRARequest, or a list of them, not {brief(wrong[0])}.")
    adapters = {path: engine.adapters.open(path) for path in dict.fromkeys(it.path for it in each if it)}
    for request, own in zip(requests, each, strict=True):
        if own:
            request.lora_request = own
            request.use_adapter(adapters[own.path])


def prepare_beams(engine: Engine, prompts: Sequence[Any], search: Any, lora_request: Any = None) -> list[Request]:
    if not isinstance(search, BeamSearchParams):
        raise RequestError(f"params must be a BeamSearchParams, not {brief(search)}.")
    search = dataclasses.replace(search)  # checked anew, and no longer the caller's
    shared = {name: getattr(search, name) for name in ("max_tokens", "ignore_eos", "include_stop_str_in_output")}
    params = SamplingParams(n=search.beam_width, logprobs=0, **shared)
    return prepare(engine, prompts, params, search=search, lora_request=lora_request)[0]


def beam_output(engine: Engine, output: RequestOutput) -> BeamSearchOutput:
    tokenizer, ids = engine.model.tokenizer, output.prompt_token_ids
    lead = None if tokenizer is None else output.prompt or tokenizer.decode(ids, skip_special_tokens=True)
    return BeamSearchOutput(
        [
            BeamSearchSequence(
                ids + each.token_ids,
                each.logprobs or [],
                each.cumulative_logprob or 0.0,
                None if lead is None else lead + each.text,
                each.finish_reason,
                each.stop_reason,
            )
            for each in output.outputs
        ]
    )


def chat_of(messages: Any, chat_template_kwargs: Any, **fields: Any) -> Chat:
    """In the library, the template's keywords may also hold what ``apply_chat_template`` takes."""
    variables = dict(MAPPING.check("chat_template_kwargs", chat_template_kwargs or {}, RequestError))
    own = {name: variables.pop(name) for name in RESERVED_VARIABLES if name in variables}
    if "messages" in own:
        raise RequestError("chat_template_kwargs may not hold the messages. Leave them out.")
    effort = fields.get("reasoning_effort")
    if effort is not None:
        TEXT.check("reasoning_effort", effort, RequestError)
    return Chat(messages, variables=variables, **fields | own)


def run_all(
    engine: Engine, requests: list[Request], compact: bool, show_progress: bool, priorities: Sequence[int] = ()
) -> list[RequestOutput]:
    finish_all(engine, requests, show_progress, priorities)
    outputs = [request.output(compact) for request in requests]
    raise_failures(requests, outputs)
    return outputs


def finish_all(
    engine: Engine, requests: Sequence[Request], show_progress: bool, priorities: Sequence[int] = ()
) -> None:
    """The requests of one priority are one flow. Those of an adapter follow each other, so that they share steps."""
    priorities = priorities or [0] * len(requests)
    adapters = {adapter: place for place, adapter in enumerate(dict.fromkeys(it.first.adapter for it in requests))}
    order = sorted(range(len(requests)), key=lambda it: (priorities[it], adapters[requests[it].first.adapter]))
    flows = {priority: Flow(priority) for priority in set(priorities)}
    with progress("prompts", len(requests), show=show_progress, delay=2, unit="", miniters=0, smoothing=0) as bar:

        def done(request: Request) -> bool:
            bar.update(len(finished) - bar.n)
            return request.finished

        finished: list[Request] = []
        try:
            for index in order:
                requests[index].on_finish = finished.append
                engine.submit(requests[index], flows[priorities[index]])
            for request in requests:
                engine.wait(lambda: done(request))  # noqa: B023
        finally:
            for request in requests:
                request.on_finish = None
                engine.abort(request)
        bar.update(len(requests) - bar.n)


def raise_failures(requests: Sequence[Request], outputs: Sequence[Any]) -> None:
    if failed := [index for index, request in enumerate(requests) if request.error]:
        reason = requests[failed[0]].error
        if len(requests) > 1:
            reason = (
                f"{len(failed)} of {len(requests)} prompts failed, the first being prompt {failed[0]}. {reason} "
                "The results of all are in this error's outputs attribute."
            )
        error = GenerationError(reason)
        error.outputs = outputs
        raise error


def stream(engine: Engine, request: Request) -> Generator[str, None, None]:
    text = request.choices[0].text
    if text is None or len(request.choices) > 1:
        raise RequestError("A stream is the text of one reply. Use n=1, detokenize=True and a tokenizer.")

    def chunks() -> Generator[str, None, None]:
        given = 0
        try:
            engine.submit(request, Flow(streams=True))
            while not request.finished or given < len(text.chunks):
                engine.wait(lambda: given < len(text.chunks) or request.finished)  # noqa: B023
                if given < len(text.chunks):
                    given += 1
                    yield text.chunks[given - 1]
        finally:
            engine.abort(request)
        if request.error:
            raise GenerationError(request.error)

    return chunks()
