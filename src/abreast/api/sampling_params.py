"""How one request samples and when it stops. The names and defaults are vLLM's."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from abreast.api.structured import STRUCTURED, StructuredOutputsParams
from abreast.core.errors import RequestError, UnknownOptionError
from abreast.options import kinds
from abreast.options.foreign import SAMPLING_OPTIONS
from abreast.options.kinds import INTEGER, MAPPING, SWITCH, TEXT, Kind, choice, list_of, option, real, whole

MAX_CHOICES = 4096
_GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 0.01
_HUGE = 1e30


def _biases(value: Any) -> dict[int, float]:
    biases = {}
    for token, bias in MAPPING.convert(value).items():
        checked = bias if bias == -math.inf else real(-_HUGE, _HUGE).convert(bias)
        biases[int(token) if isinstance(token, str) else INTEGER.convert(token)] = checked
    return biases


_STRINGS = list_of(TEXT, "a string or a list of strings, none of them empty")
_IDS = list_of(INTEGER, "a list of token ids")
_BIASES = Kind("a dict from token id to a finite number (or -inf, to ban it)", _biases, json.loads)
_KINDS = choice("cumulative", "delta", "final_only")
# The value may also be a member of vLLM's enum.
_KIND = dataclasses.replace(_KINDS, convert=lambda value: _KINDS.convert(getattr(value, "name", value)))


@dataclass(init=False)
class SamplingParams:
    n: int = option(1, whole(1, MAX_CHOICES), "How many replies to draw for the prompt.")
    temperature: float = option(1.0, real(0, _HUGE), "0 is greedy; higher is more random.")
    top_p: float = option(1.0, real(0, 1, above=True), "Keep the likeliest tokens that hold this much probability.")
    top_k: int = option(0, whole(-1), "Keep this many of the likeliest tokens. 0 and -1 keep all.")
    min_p: float = option(0.0, real(0, 1), "Drop tokens under this share of the likeliest one's probability.")
    presence_penalty: float = option(0.0, real(-2, 2), "Taken off the logit of each token already in the reply.")
    frequency_penalty: float = option(0.0, real(-2, 2), "Taken off a logit for each time that it is in the reply.")
    repetition_penalty: float = option(
        1.0, real(0, _HUGE, above=True), "Scales down the logits of tokens in the prompt or the reply."
    )
    seed: int | None = option(None, INTEGER, "The same seed gives the same reply. -1 is no seed.")
    max_tokens: int | None = option(16, whole(0), "The most tokens in the reply. None is the context that is left.")
    min_tokens: int = option(0, whole(0), "Nothing but the length stops a reply before this many tokens.")
    stop: str | list[str] | None = option(None, _STRINGS, "Text that ends the reply, and is cut from it.")
    stop_token_ids: list[int] | None = option(None, _IDS, "Tokens that end the reply.")
    include_stop_str_in_output: bool = option(False, SWITCH, "Keep the stop text in the reply.")
    ignore_eos: bool = option(False, SWITCH, "Go on past the model's end-of-sequence tokens.")
    logit_bias: dict[int, float] | None = option(None, _BIASES, "Added to the logits of these tokens.")
    allowed_token_ids: list[int] | None = option(None, _IDS, "Sample from these tokens only.")
    bad_words: list[str] | None = option(None, _STRINGS, "Words that the reply may not complete.")
    structured_outputs: StructuredOutputsParams | None = option(
        None,
        STRUCTURED,
        "Constrain the reply to a JSON schema, a regex, a choice or a grammar. Also spelled guided_decoding.",
    )
    thinking_token_budget: int | None = option(
        None, whole(0), "In a chat, end the model's reasoning after this many tokens, so that it answers."
    )
    logprobs: int | None = option(None, whole(-1), "Report each token's logprob, and this many top ones. -1 is all.")
    prompt_logprobs: int | None = option(None, whole(-1), "The same for the tokens of the prompt.")
    truncate_prompt_tokens: int | None = option(
        None, whole(-1), "Keep only this many tokens from the end of the prompt. -1 keeps what fits."
    )
    detokenize: bool = option(True, SWITCH, "Turn the reply into text.")
    skip_special_tokens: bool = option(True, SWITCH, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = option(True, SWITCH, "Accepted, as in vLLM. No space is ever added.")
    output_kind: str = option("cumulative", _KIND, "What AsyncLLM yields: all so far, what is new, or only the whole.")

    def __init__(self, n: int = 1, **options: Any) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        vars(self).update(defaults, n=n)
        for name, value in options.items():
            if name in defaults:
                setattr(self, name, value)
            elif name == "guided_decoding":
                self.structured_outputs = options.get("structured_outputs") or value
            elif name not in SAMPLING_OPTIONS:
                raise UnknownOptionError.among(name, defaults, "a sampling parameter")
            elif name != "best_of" or value != n:
                SAMPLING_OPTIONS[name].judge(name, value, RequestError, once=True)
        unlimited = self.max_tokens is None
        kinds.check_options(self, RequestError)
        if unlimited:
            self.max_tokens = None
        self._normalise()
        self._check_together()

    def _normalise(self) -> None:
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        if self.seed == -1:
            self.seed = None
        if self.temperature < _GREEDY_BELOW:
            self.temperature, self.top_p, self.top_k, self.min_p = 0.0, 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, _LOWEST_TEMPERATURE)

    def _check_together(self) -> None:
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1. It may be 0 only to score a prompt (prompt_logprobs).")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Raise max_tokens."
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True. Turn it on, or use stop_token_ids.")
        if self.structured_outputs and self.min_tokens:
            raise RequestError("min_tokens cannot be kept with structured_outputs. Put the length into the grammar.")
        if self.allowed_token_ids == []:
            raise RequestError("allowed_token_ids is empty, so nothing could be sampled. Use None to allow all.")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens=0 would leave no prompt. Use -1, or at least 1.")

    def clone(self) -> "SamplingParams":
        """An independent copy, checked again, since callers may have assigned to this one."""
        return SamplingParams(**vars(self))
