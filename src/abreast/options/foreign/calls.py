"""vLLM's options of one request that are none of ours."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from abreast.core.errors import RequestError
from abreast.options.foreign.engine import ENGINE_OPTIONS
from abreast.options.foreign.entry import Foreign, all_refused, ignored, refused

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
_NO_BEAMS = "call beam_search with BeamSearchParams"
_SCORING = "use logprobs or prompt_logprobs, where -1 gives every token's; or LLM.score"

SAMPLING_OPTIONS: dict[str, Foreign] = {
    "best_of": refused("ask for n choices with logprobs=0, and rank them by cumulative_logprob"),
    "use_beam_search": refused(_NO_BEAMS, switch=True),
    "length_penalty": refused(_NO_BEAMS, 1),
    "early_stopping": refused(_NO_BEAMS, switch=True),
    "extra_args": refused("no plug-in would read it, so leave it out", {}),
    **dict.fromkeys(("logprob_token_ids", "prompt_logprob_token_ids", "trace_decode_token_ids"), refused(_SCORING)),
    "prompt_logprob_start": refused(_SCORING, 0),
    "repetition_detection": refused("limit a reply with max_tokens, stop or repetition_penalty"),
    **{name: ENGINE_OPTIONS[name] for name in ("logits_processors", "stream_interval")},
    **ignored("replies carry no watermark", switches="watermarking"),
    **ignored("logprobs become compact by themselves, when memory is short", switches="flat_logprobs"),
    **ignored("the prefix cache changes no result", switches="skip_reading_prefix_cache"),
    **ignored("only vLLM's own code reads it", "output_text_buffer_length routed_experts_prompt_start", "skip_clone"),
}

CALL_OPTIONS: dict[str, Foreign] = {
    **{name: ENGINE_OPTIONS[name] for name in ("mm_processor_kwargs", "media_io_kwargs")},
    **{name: SAMPLING_OPTIONS[name] for name in ("watermarking", "skip_reading_prefix_cache")},
    **all_refused("use truncate_prompt_tokens, or give token ids from get_tokenizer()", "tokenization_kwargs"),
    **all_refused("all callers share the prefix cache, unless enable_prefix_caching=False", "cache_salt"),
    **all_refused('give the text beside the ids: {"prompt": ..., "prompt_token_ids": ...}', "prompt_text"),
    **all_refused("use chat, whose template marks the reasoning", "reasoning_parser_kwargs", "reasoning_ended"),
    **all_refused("to read the metrics, call get_metrics()", "stat_loggers"),
    **ignored("no tracer is built in", "trace_headers usage_context arrival_time"),
    **ignored(
        "the engine decides where and when a request runs",
        "data_parallel_rank session_id kv_hints concurrency_limit",
        "enable_multiprocessing reset_running_requests reset_connector",
    ),
    "start_engine_loop": Foreign("the loop always runs", (True,)),
    # Of embed, a reranker's score, and PoolingParams.
    **dict.fromkeys(
        ("use_activation", "activation", "normalize", "softmax"),
        refused("pooling and normalizing follow the model's own files, so leave it out"),
    ),
    **all_refused(
        "a text gets one embedding or one score, so leave it out",
        "step_tag_id returned_token_ids late_interaction_params late_chunking_params extra_kwargs",
        "requires_token_ids",
    ),
    **ignored("an embedding or a score comes whole", "output_kind"),
    "task": refused("the model's task decides, so leave it out", "embed"),
    "pooling_params": refused("give truncate_prompt_tokens itself"),
    "lora_request": refused("adapters are for models that generate"),
    "chat_template": refused("a reranker has its own prompt; change its task with rerank(instruction=...)"),
    "chat_template_content_format": refused("a reranker has its own prompt, so leave it out", "auto"),
    # Of BeamSearchParams and LoRARequest.
    **dict.fromkeys(
        ("structured_outputs", "allowed_token_ids"), refused("beams cannot be constrained; use generate, with n")
    ),
    "skip_special_tokens": refused("decode a beam's tokens with get_tokenizer()", True),
    **ignored("the layout is read from the adapter's files", switches="is_3d_lora_weight"),
}
"""Keywords of methods and of the smaller classes. Where one has a parameter of the same name, that is used."""


def foreign_keywords(target: _Callable) -> _Callable:
    """Lets a function, or a class's constructor, also take the keywords in ``CALL_OPTIONS``."""
    if isinstance(target, type):
        target.__init__ = foreign_keywords(target.__init__)  # type: ignore[misc]
        return target
    foreign = CALL_OPTIONS.keys() - inspect.signature(target).parameters.keys()

    @functools.wraps(target)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in [name for name in keywords if name in foreign]:
            CALL_OPTIONS[name].judge(name, keywords.pop(name), RequestError, once=True)
        return target(*arguments, **keywords)

    return cast(_Callable, call)
