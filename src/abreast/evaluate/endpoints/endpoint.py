"""Finds out what an endpoint can do, and runs queries on it."""

import contextlib
import math
import queue
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.evaluate.endpoints.client import Client, Refused
from abreast.evaluate.endpoints.settings import EndpointSettings
from abreast.evaluate.queries import Failure, Generation, Key, Losses, Outcome, Prediction, Query, Reply, Scoring
from abreast.scheduler.sequence import common_length
from abreast.text.chat.formats import THINK

_PROBE = "The capital of France is Paris."
_PROBE_TOKENS = 16
_MAX_STOPS = 4
"""OpenAI's limit. The text is cut here at any further one."""
_UNFILTERED = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)|(?<=。)(?=\w)")


class Endpoint:
    """Makes no request before ``connect``."""

    def __init__(self, settings: EndpointSettings) -> None:
        self.settings, self._client = settings, Client(settings)
        self.model, self.connected = settings.model, False
        self._card: Mapping[str, Any] = {}
        self._length_field = settings.length_field
        self._stops = _MAX_STOPS
        self._answered: list[Generation] = []
        self._near = ""
        self._generated: int | None = None
        """The tokens that a scoring request must ask for, since some servers refuse 0."""

    @property
    def context(self) -> int | None:
        length = self._card.get("max_model_len")
        return length if isinstance(length, int) else None

    @property
    def root(self) -> Any:
        """The checkpoint behind the model's name, where the server tells it."""
        return self._card.get("root")

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._card.get("generation_defaults") or {}

    def connect(self) -> None:
        cards, url = {}, self.settings.url
        with contextlib.suppress(Refused, *_MALFORMED):
            cards = {str(card["id"]): card for card in self._client.call(f"{url}/models")["data"]}
        if self.model is None:
            bases = {card.get("root") or name: name for name, card in reversed(cards.items()) if not card.get("parent")}
            if len(bases) != 1:
                listed = f"serves {brief(list(cards), 200)}" if cards else "lists no model"
                raise ConfigError(f"{url} {listed}. Check the URL, and name the model as in {url}#NAME.")
            (self.model,) = bases.values()
        self._card, self.connected = cards.get(self.model, {}), True
        self._near = did_you_mean(self.model, cards) if self.model not in cards else ""

    def can_reply(self, sampling: Mapping[str, Any], chat: bool, required: bool = True) -> bool:
        """By one short request. Unless ``required``, a model without a chat template gives False."""
        prompt = [{"role": "user", "content": _PROBE}] if chat else _PROBE
        trial = Generation(prompt, {**sampling, "max_tokens": max(_PROBE_TOKENS, sampling.get("min_tokens", 0))})
        while self.connected and trial not in self._answered:
            try:
                self._generate(trial)
                self._answered.append(trial)
            except (Refused, *_MALFORMED) as error:
                if "max_completion_tokens" in str(error) and self._length_field == "max_tokens":
                    self._length_field = "max_completion_tokens"
                elif "'stop'" in str(error) and self._stops:  # both as for OpenAI's reasoning models
                    self._stops = 0
                elif chat and not required and re.search("chat.template|not a chat model", str(error), re.I):
                    return False
                else:
                    raise ConfigError(
                        f"{self.settings.url}{'/chat' if chat else ''}/completions gives no reply from {self.model}. "
                        f"{_cause(error)}{self._near} Check the URL, the model's name and the sampling, or try "
                        f"--hf-type {'base' if chat else 'chat'} and a dataset that is scored by its replies."
                    ) from None
        return True

    def check_echo(self, dataset: str) -> None:
        if not self.connected or self._generated is not None:
            return
        for generated in (0, 1):
            self._generated = generated
            try:
                ((tokens, logprobs),) = self._echo([_PROBE])
                if len(tokens) > 3 and math.isfinite(math.fsum(logprobs[1:])):
                    return
                cause = "It does not score the prompt."
            except (Refused, *_MALFORMED) as error:
                cause = _cause(error) if isinstance(error, Refused) else "It does not score the prompt."
        raise ConfigError(
            f"{dataset} is scored by loss, and {self.settings.url}/completions lacks echo with logprobs. {cause}"
            f"{self._near} Use a dataset that is scored by its replies, such as mmlu_gen or ceval_gen."
        )

    def tokenize(self, text: str, first: bool = True) -> list[int]:
        """By vLLM's route. A text that is too long for it is sent in halves."""
        url = self.settings.url.removesuffix("/v1") + "/tokenize"
        try:
            answer = self._client.call(url, {"model": self.model, "prompt": text, "add_special_tokens": first})
            if tokens := [int(token) for token in answer["tokens"]]:
                return tokens
            raise Refused("It gives no tokens.")
        except (Refused, *_MALFORMED) as error:
            joint = _BETWEEN_WORDS.search(text, len(text) // 2) if len(text) > 1000 else None
            if joint and isinstance(error, Refused) and error.status in (400, 413):
                return self.tokenize(text[: joint.start()], first) + self.tokenize(text[joint.start() :], False)
            raise ConfigError(
                f"Perplexity is scored in windows of tokens, and {url} does not tokenize. {_cause(error)} Load the "
                "model itself, or leave that dataset out."
            ) from None

    def run(self, queries: Iterable[tuple[Key, Query | Failure]]) -> Iterator[tuple[Key, Outcome]]:
        """The threads are daemons, so that Ctrl-C waits for no reply."""
        finished: queue.SimpleQueue[tuple[Key, Outcome] | BaseException] = queue.SimpleQueue()
        running = 0

        def work(key: Key, query: Query | Failure) -> None:
            try:
                finished.put((key, self._outcome(query)))
            except BaseException as error:
                finished.put(error)

        def take() -> tuple[Key, Outcome]:
            if isinstance(result := finished.get(), BaseException):
                raise result
            return result

        for entry in queries:
            if running == self.settings.concurrency:
                yield take()
                running -= 1
            threading.Thread(target=work, args=entry, daemon=True).start()
            running += 1
        for _ in range(running):
            yield take()

    def _outcome(self, query: Query | Failure) -> Outcome:
        assert not isinstance(query, Prediction)
        try:
            if isinstance(query, Failure):
                return query
            return self._generate(query) if isinstance(query, Generation) else self._score(query)
        except (Refused, *_MALFORMED) as error:
            return Failure(_cause(error))

    def _generate(self, query: Generation) -> Reply:
        chat = not isinstance(query.prompt, str)
        body = {
            "model": self.model,
            "messages" if chat else "prompt": query.prompt,
            **self._fields(query.sampling, chat),
        }
        choice = self._client.call(f"{self.settings.url}{'/chat' if chat else ''}/completions", body)["choices"][0]
        message = choice["message"] if chat else {"content": choice["text"]}
        text, is_cut = message.get("content") or message.get("refusal") or "", choice.get("finish_reason") == "length"
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        if not isinstance(text, str):
            raise TypeError
        if not query.sampling.get("include_stop_str_in_output"):
            for stop in query.sampling.get("stop", ())[self._stops :]:
                text, is_cut = text.partition(stop)[0], is_cut and stop not in text
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            text = f"{THINK.opener}{thought}{THINK.closer}{text}" if text else f"{THINK.opener}{thought}"
        return Reply(text, is_cut)

    def _fields(self, sampling: Mapping[str, Any], chat: bool) -> dict[str, Any]:
        """Only what was asked for, since a server may refuse a field that it does not know."""
        fields = {name: value for name, value in sampling.items() if value not in (None, [])}
        if self.context:  # vLLM and Abreast, which would fill these in from the model's generation config
            fields = _UNFILTERED | fields
        if stops := fields.pop("stop", [])[: self._stops]:
            fields["stop"] = stops
        if (seed := fields.pop("seed", None)) is not None and fields.get("temperature"):
            fields["seed"] = seed if self._card.get("owned_by") == "abreast" else seed % 2**31
        length = fields.pop("max_tokens")
        fields[self._length_field if chat else "max_tokens"] = None if length >= (self.context or math.inf) else length
        return fields | dict(self.settings.extra_body)

    def _score(self, query: Scoring) -> Losses:
        """As in the engine, a token that straddles the joint belongs to the ending."""
        strings = [query.context + ending for ending in query.endings]  # type: ignore[operator]
        echoed = self._echo(strings if query.include_context else [*strings, query.context])
        lead = [] if query.include_context else echoed.pop()[0]
        scored = [logprobs[max(1, common_length(lead, tokens)) :] for tokens, logprobs in echoed]
        return Losses([-math.fsum(each) for each in scored], [len(each) for each in scored])

    def _echo(self, prompts: list[Any]) -> list[tuple[list[Any], list[float]]]:
        """Each prompt's tokens, and their logprobs."""
        body = {"model": self.model, "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
        answer = self._client.call(f"{self.settings.url}/completions", body | {"max_tokens": self._generated})
        by_index = {choice["index"]: choice["logprobs"] for choice in answer["choices"]}
        end = -1 if self._generated else None
        return [(by_index[at]["tokens"][:end], by_index[at]["token_logprobs"][:end]) for at in range(len(prompts))]


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, Refused) else "Its answer does not have the form of OpenAI's."
