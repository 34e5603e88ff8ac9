"""From a request's fields to the engine's parameters."""

from collections.abc import Mapping
from typing import Any

from abreast.api.beam_params import BeamSearchParams
from abreast.api.sampling_params import SamplingParams
from abreast.server.errors import ApiError
from abreast.server.protocol import Generation, Sampled
from abreast.server.settings import ServerConfig

FIELDS = [name for name in Sampled.model_fields if name != "model"]
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_NOT_WITH_BEAMS = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens"), 0),
    **dict.fromkeys(("logit_bias", "allowed_token_ids", "bad_words"), None),
    "repetition_penalty": 1,
}
"""Fields that a beam search refuses, each with its neutral value, which is accepted."""


def sampling_params(body: Sampled, defaults: Mapping[str, Any], config: ServerConfig, **more: Any) -> SamplingParams:
    """What the body leaves out is taken from ``defaults``."""
    given = {name: getattr(body, name) for name in FIELDS} | more
    if isinstance(body, Generation) and body.max_completion_tokens is not None:  # the newer field wins
        given["max_tokens"] = body.max_completion_tokens
    given["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop or ()) if stop]
    if body.logit_bias:
        given["logit_bias"] = {token: max(-100, min(100, bias)) for token, bias in body.logit_bias.items()}
    if body.top_p == 0:  # OpenAI accepts 0, which keeps only the likeliest token
        given |= {"top_p": 1, "top_k": 1}
    if config.ignore_eos:
        given["ignore_eos"] = True
    return SamplingParams(**{**defaults, **{name: value for name, value in given.items() if value is not None}})


def constraint(body: Generation) -> tuple[str, dict[str, Any]] | None:
    """The field that asks for constrained decoding, and its value as keywords of StructuredOutputsParams."""
    asked = {name: {name.removeprefix("guided_"): it} for name in _GUIDED if (it := getattr(body, name)) is not None}
    if body.structured_outputs:
        asked["structured_outputs"] = body.structured_outputs
    if (form := body.response_format) and form.type == "json_object":
        asked["response_format"] = {"json_object": True}
    elif form and form.type == "json_schema":
        if form.json_schema is None or form.json_schema.schema_ is None:
            raise ApiError("response_format has no json_schema.schema. Add it.", "response_format.json_schema.schema")
        asked["response_format"] = {"json": form.json_schema.schema_}
    if len(asked) > 1:
        raise ApiError(f"{' and '.join(asked)} cannot be used together. Give one.", next(iter(asked)))
    whitespace = {"whitespace_pattern": body.guided_whitespace_pattern}
    return next(((name, whitespace | keywords) for name, keywords in asked.items()), None)


def beam_search(body: Generation, params: SamplingParams, config: ServerConfig) -> BeamSearchParams | None:
    """vLLM's width is n. ZhiLight's is best_of, of which the best n are returned."""
    width = body.best_of or params.n
    if width < params.n:
        raise ApiError(f"best_of is {width}, and must be at least n ({params.n}). Raise it.", "best_of")
    if not body.use_beam_search:
        if width > params.n:
            raise ApiError("best_of works only with use_beam_search. Set that, or ask for n choices.", "best_of")
        return None
    if width > config.dyn_max_beam_size:
        raise ApiError(
            f"A beam search of width {width} is over this server's {config.dyn_max_beam_size}. Ask for less, or start "
            "it with a higher --dyn-max-beam-size.",
            "best_of" if body.best_of else "n",
        )
    for name, neutral in _NOT_WITH_BEAMS.items():
        if getattr(body, name) not in (None, neutral, [], {}):
            raise ApiError(
                f"{name} does not work with use_beam_search, which follows raw logprobs. Leave it out.", name
            )
    if params.structured_outputs or params.max_tokens == 0:
        raise ApiError(
            "use_beam_search needs an unconstrained reply, of at least one token. Leave it out.", "use_beam_search"
        )
    options: dict[str, Any] = {"length_penalty": body.length_penalty, "early_stopping": body.early_stopping}
    return BeamSearchParams(width, params.max_tokens or 1, **options)


def field_names(body: Generation, constraint: tuple[str, Any] | None) -> dict[str, str]:
    """Maps the words in the engine's messages to the request's own fields, where the two differ."""
    words = ("structured_outputs", "schema", "json", "regex", "choice", "grammar")
    names = dict.fromkeys(words, constraint[0]) if constraint else {}
    return names if body.max_completion_tokens is None else names | {"max_tokens": "max_completion_tokens"}
