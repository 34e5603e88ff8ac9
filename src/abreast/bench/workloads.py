"""The prompts that a benchmark runs."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.system.files import read_user_text
from abreast.text import conversations
from abreast.text.tokenizer import Tokenizer

# vLLM's filter on ShareGPT, so that the figures are comparable.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_PAIR = 4, 1024, 2048

WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "into has more her two like him see time could no make than first been its who now people my made over did down "
    "way find use may water long little very after called just where most know get through back much before go good new"
).split()
"""For a server's random prompts. Each is one token in the usual vocabularies, so no tokenizer is needed."""


class Job(NamedTuple):
    prompt: list[int]
    output_length: int


def random_jobs(
    rng: random.Random,
    tokens: Sequence[int],
    count: int,
    lengths: tuple[int, int],
    spread: float = 0.0,
    prefix: int = 0,
    prefixes: int = 1,
) -> list[Job]:
    """Prompts differ right after the shared prefix, if the vocabulary allows, so a prefix cache skews no result."""
    shared = [rng.choices(tokens, k=prefix) for _ in range(prefixes)]
    firsts = rng.sample(tokens, min(count, len(tokens)))
    jobs = []
    for index in range(count):
        size, reply = (max(1, round(length * rng.uniform(1 - spread, 1 + spread))) for length in lengths)
        own = [firsts[index % len(firsts)], *rng.choices(tokens, k=size - 1)]
        jobs.append(Job(shared[index % prefixes] + own, reply))
    return jobs


def read_sharegpt(path: Path) -> list[tuple[str, str]]:
    """The user's first question that has an answer, and that answer, from a JSON list or from JSON lines."""
    text = read_user_text(path)
    try:
        if text.lstrip().startswith("["):
            entries = json.loads(text)
        else:
            entries = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON ({error}). Give a ShareGPT file.") from None
    pairs = [pair for entry in entries if (pair := _first_turns(entry))]
    if not pairs:
        raise ConfigError(
            f"{path} holds no conversation of two turns. Give a ShareGPT file, whose entries look like "
            '{"conversations": [{"from": "human", "value": "question"}, {"from": "gpt", "value": "answer"}]}.'
        )
    return pairs


def _first_turns(entry: Any) -> tuple[str, str] | None:
    """Where no role is known, the speakers are taken to alternate."""
    turns = conversations.turns_of(entry)
    if not any(turn.role for turn in turns):
        return (turns[0].text, turns[1].text) if len(turns) > 1 else None
    return next(iter(conversations.exchanges(turns)), None)


def sharegpt_jobs(
    rng: random.Random,
    pairs: list[tuple[str, str]],
    tokenizer: Tokenizer,
    count: int,
    output_length: int | None,
    context: int,
    as_chat: bool,
) -> list[Job]:
    jobs = []
    for pair in rng.sample(pairs, len(pairs)):
        question, answer = (text.encode(errors="replace").decode() for text in pair)
        prompt = tokenizer.encode(question)
        if as_chat:
            prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        reply = output_length or len(tokenizer.encode(answer))
        fits = len(prompt) <= _LONGEST_PROMPT and len(prompt) + reply <= min(_LONGEST_PAIR, context)
        if fits and len(prompt) >= _SHORTEST and (output_length or reply >= _SHORTEST):
            jobs.append(Job(prompt, reply))
        if len(jobs) == count:
            return jobs
    if not jobs:
        raise ConfigError(
            f"No conversation in the file has a prompt of {_SHORTEST} to {_LONGEST_PROMPT} tokens and a reply that "
            f"fits with it in {min(_LONGEST_PAIR, context)}. Use another file, or random prompts."
        )
    notice(f"only {len(jobs)} conversations in the file are usable, so that many are run.")
    return jobs
