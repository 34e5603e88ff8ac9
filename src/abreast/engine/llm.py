"""The offline API. It is vLLM's; ``abreast.compat`` adds what only ported programs call."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar, overload

from abreast.api.beam_params import BeamSearchOutput, BeamSearchParams
from abreast.api.lora import LoRARequest
from abreast.api.outputs import RequestOutput, ScoreOutput
from abreast.api.pooling import EmbeddingRequestOutput, PoolingParams, RerankOutput, ScoringRequestOutput
from abreast.api.prompts import Message, Prompt
from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import RequestError, brief
from abreast.engine import calls, pooling_calls, scoring
from abreast.engine.admission import as_prompts, is_token_list
from abreast.engine.replicas import start_engine
from abreast.options.config import EngineConfig
from abreast.options.foreign import ENGINE_OPTIONS, foreign_keywords
from abreast.options.kinds import INTEGER, choice, list_of
from abreast.text.chat.request import Chat
from abreast.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Text = str | Sequence[int]
_Self = TypeVar("_Self")


class LoadedModel:
    """An engine that its caller's thread drives, with all but the ways to send it requests."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = start_engine(EngineConfig.from_options({"model": model, **options}))

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.admission.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without sampling parameters uses: those of the model's generation config."""
        return SamplingParams(**self._engine.model.defaults.sampling)

    @foreign_keywords
    def reset_prefix_cache(self) -> bool:
        self._engine.forget_prefixes()
        return True

    def close(self) -> None:
        """Stops the threads and frees the memory. Dropping the last reference does so too."""
        self._engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LLM(LoadedModel):
    """A loaded model. ``model`` is a Hub id or a folder; docs/options.md lists the keywords.

    Several threads may call it at once, and their requests are then batched.
    """

    @foreign_keywords
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the outputs in the same order. A lower ``priority`` is served first."""
        listed = _as_list(prompts if prompt_token_ids is None else prompt_token_ids)
        if prompt_token_ids is not None:
            texts = [None] * len(listed) if prompts is None else _as_list(prompts)
            _same_length("prompts", texts, listed)
            listed = [{"prompt": text, "prompt_token_ids": ids} for text, ids in zip(texts, listed, strict=True)]
        priorities = _priorities(priority, listed)
        requests, compact = calls.prepare(self._engine, listed, sampling_params, lora_request=lora_request)
        return calls.run_all(self._engine, requests, compact, bool(use_tqdm), priorities)

    @foreign_keywords
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation, or to each of a list. Each output's ``message`` has its reasoning and calls."""
        ENGINE_OPTIONS["mm_processor_kwargs"].judge("mm_processor_kwargs", mm_processor_kwargs, RequestError)
        choice("auto", "string").check("chat_template_content_format", chat_template_content_format, RequestError)
        options: dict[str, Any] = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "reasoning_effort": reasoning_effort,
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        chats = [calls.chat_of(it, chat_template_kwargs, **options) for it in (messages if several else [messages])]
        priorities = _priorities(priority, chats)
        requests, compact = calls.prepare(self._engine, chats, sampling_params, lora_request=lora_request)
        return calls.run_all(self._engine, requests, compact, bool(use_tqdm), priorities)

    @foreign_keywords
    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        *,
        priority: Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The best continuations of each prompt, ranked as transformers ranks them."""
        requests = calls.prepare_beams(self._engine, _as_list(prompts), params, lora_request)
        outputs = calls.run_all(self._engine, requests, False, use_tqdm, _priorities(priority, requests))
        return [calls.beam_output(self._engine, it) for it in outputs]

    @foreign_keywords
    def embed(
        self,
        prompts: Prompt | Sequence[int] | Sequence[Prompt | Sequence[int]],
        *,
        pooling_params: PoolingParams | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding of each text, in the same order. ``prompt_name`` chooses one of the model's own prompts."""
        options = pooling_params, dimensions, truncate_prompt_tokens, prompt_name
        requests = pooling_calls.embedding_requests(self._engine, prompts, *options)
        calls.finish_all(self._engine, requests, bool(use_tqdm))
        return pooling_calls.embeddings(requests)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[RerankOutput]:
        """The documents with their scores, the most relevant to the query first."""
        documents, top_n = pooling_calls.rerank_arguments(query, documents, top_n)
        requests = pooling_calls.pair_requests(self._engine, query, documents, truncate_prompt_tokens, instruction)
        calls.finish_all(self._engine, requests, bool(use_tqdm))
        return pooling_calls.ranking(requests, documents, top_n)

    @overload
    def score(  # type: ignore[overload-overlap]  # a string is a sequence of strings
        self,
        context: Text,
        continuations: Sequence[Text],
        *,
        include_context: bool = ...,
        use_tqdm: bool = ...,
        lora_request: Adapters = ...,
    ) -> list[ScoreOutput]: ...

    @overload
    def score(
        self,
        context: Sequence[Text],
        continuations: Sequence[Sequence[Text]],
        *,
        include_context: bool = ...,
        use_tqdm: bool = ...,
        lora_request: Adapters = ...,
    ) -> list[list[ScoreOutput]]: ...

    @overload
    def score(
        self,
        context: str | Sequence[str],
        continuations: str | Sequence[str],
        *,
        use_tqdm: bool = ...,
        truncate_prompt_tokens: int | None = ...,
    ) -> list[ScoringRequestOutput]: ...

    @foreign_keywords
    def score(
        self,
        context: Any,
        continuations: Any,
        *,
        include_context: bool = False,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Any:
        """The log-probability of each continuation after the context, or with ``include_context`` of each whole string.

        A list of contexts takes a list of continuations for each, and gives a list of results for each.

        On a reranker it is vLLM's ``score``: of one query with each document, or of a list of queries with one each.
        """
        if self._engine.model.task == "rerank":
            if include_context or lora_request:
                raise RequestError("include_context and lora_request are for a model that generates. Leave them out.")
            pairs = pooling_calls.pair_requests(self._engine, context, continuations, truncate_prompt_tokens, None)
            calls.finish_all(self._engine, pairs, bool(use_tqdm))
            return pooling_calls.scores(pairs)
        self._engine.admission.require("rerank" if self._engine.model.pooler else "generate")
        if truncate_prompt_tokens is not None:
            raise RequestError("score takes truncate_prompt_tokens only on a reranker. Shorten the context instead.")
        several = isinstance(context, list | tuple) and not is_token_list(context)
        contexts, each = (list(context), _as_list(continuations)) if several else ([context], [continuations])
        _same_length("continuations", each, contexts)
        requests = scoring.prepare(self._engine, contexts, each, bool(include_context))
        calls.use_adapters(self._engine, requests, lora_request)
        calls.finish_all(self._engine, requests, bool(use_tqdm))
        calls.raise_failures(requests, results := [request.scores() for request in requests])
        return results if several else results[0]

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[str, None, None]:
        """Yields the reply to a prompt, or to a list of messages, as it is made. Closing the iterator stops it."""
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])
        (request,), _ = calls.prepare(
            self._engine, [Chat(prompt) if is_chat else prompt], params, lora_request=lora_request
        )
        return calls.stream(self._engine, request)


def _as_list(prompts: Any) -> list[Any]:
    if prompts is None:
        raise RequestError("There is no prompt. Pass a string, or a list of them.")
    return as_prompts(prompts)


def _priorities(given: Any, prompts: list[Any]) -> list[int]:
    if given is None:
        return []
    priorities: list[int] = list_of(INTEGER, "a list of whole numbers").check("priority", given, RequestError)
    _same_length("priority", priorities, prompts)
    return priorities


def _same_length(name: str, values: list[Any], prompts: list[Any]) -> None:
    if len(values) != len(prompts):
        raise RequestError(f"{name} must have an entry for each of the {len(prompts)} prompts, not {brief(values)}.")
