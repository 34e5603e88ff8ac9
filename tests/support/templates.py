"""Holds a chat template to its own calls: what it renders is parsed, whole and cut, sent back, and enforced.

``python -m support.templates FOLDER`` does so for each .jinja file there, such as llama.cpp's models/templates.
"""

import dataclasses
import json
import os
import random
import re
import sys
from array import array
from pathlib import Path

import jsonschema
import numpy as np
import tokenizers

from abreast import SamplingParams
from abreast.core.errors import RequestError
from abreast.engine.chat import Chats
from abreast.text.chat.events import joined
from abreast.text.chat.request import Chat
from abreast.text.grammar import Grammars
from abreast.text.tokenizer import Tokenizer

ENDS = (
    *(
        "</s>",
        "<eot>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|return|>",
        "<|call|>",
        "<|end_of_text|>",
        "<turn|>",
    ),
    *(
        "<|tool_response>",
        "<|END_OF_TURN_TOKEN|>",
        "<｜end▁of▁sentence｜>",
        "[e~[",
        "<seed:eos>",
        "<|eot|>",
        "<|calls|>",
    ),
    *("<|ifm|im_end|>", "<|end_of_msg|>", "<end_of_sentence>", "<SPECIAL_12>", "<|role_end|>", "</assistant>", "<sep>"),
    *("<｜hy_eos:opensource｜>", "<|content_model_end_sampling|>", "<|message_sep|>\n\n", "<|assistant_end|>"),
)
"""Those of published models."""
PLACE = {"type": "object", "properties": {"city": {"enum": ["北京", "a b"]}, "at": {"type": ["integer", "null"]}}}
PLACE |= {"required": ["city"], "additionalProperties": False}
PROPERTIES = {
    "agent": {"type": "string", "maxLength": 6},
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "done": {"type": "boolean"},
    "place": {"$ref": "#/$defs/place"},
    "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{1,3}$"}, "maxItems": 2},
    "text": {"type": "string", "maxLength": 40},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["agent", "place"], "additionalProperties": False}
SCHEMA["$defs"] = {"place": PLACE}
ARGUMENTS = {"agent": "007", "count": 7, "done": True, "place": {"city": "北京"}, "tags": ["a", "b"]}
ARGUMENTS["text"] = "  a < b\nx = {y}"
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "find_time"}},
]
CALLS = [("find", ARGUMENTS), ("find_time", {})]
QUESTION = [{"role": "user", "content": "Where?"}]


class Model:
    """A vocabulary of bytes and, with ``tags``, of each tag in the template. It has no weights."""

    def __init__(self, template, tags=True, **parsers):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        core = tokenizers.Tokenizer(tokenizers.models.BPE({it: index for index, it in enumerate(alphabet)}, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        ends = ["</s>", *(it for it in ENDS[1:] if it.strip() in template)]
        ends += ["<|end|>"] if "<|end|>" in template and "<|assistant|>" in template else []
        found = re.findall(r"""<\|"\|>|｜DSML｜|<[|｜/\w][\w|｜▁:/]+>|\[/?[A-Z_]{4,}\]""", template) if tags else []
        core.add_special_tokens(list(dict.fromkeys([*ends, "<s>", *found])))
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        self.tokenizer = Tokenizer(Path(os.devnull), None, (core, settings))
        self.eos = {core.token_to_id(it) for it in ends}
        self.grammars = Grammars(self.tokenizer, len(self.tokenizer), self.eos)
        self.chats, self._parsers = Chats(self.tokenizer, self.grammars, self.eos), parsers

    def chat(self, messages=QUESTION, **fields):
        return Chat(messages, **{"tools": TOOLS, "in_parts": True, **self._parsers, **fields})

    def prompt(self, messages, **fields):
        return self.chats.prompt(self.chat(messages, **fields))[0]

    def shape(self, params=None, **fields):
        chat = self.chat(**fields)
        return self.chats.shape(chat, *self.chats.prompt(chat), params or SamplingParams(max_tokens=None))

    def text(self, tokens, shape):
        """As the engine would decode them."""
        ending = next((index for index, token in enumerate(tokens) if token in self.eos), None)
        kept = (self.tokenizer.pieces[it] for it in tokens[:ending] if it not in shape.silent)
        return b"".join(kept).decode(errors="replace")

    def guide(self, params, shape):
        return self.grammars.guides(params.structured_outputs, 1, 4000, shape.thinking, shape.frame)[0]

    def accepts(self, params, shape, text):
        """Whether the grammar lets the model write this, and then stop."""
        guide, reply = self.guide(params, shape), array("i")
        for token in self.tokenizer.encode(text, False):
            if token not in _allowed(guide.mask(reply)):
                return False
            reply.append(token)
        return guide.complete(reply) or bool(self.eos & {*_allowed(guide.mask(reply))})

    def sample(self, params, shape, seed):
        """A random reply under the grammar. It leans to punctuation and markup, and so ends."""
        guide, reply, rng = self.guide(params, shape), array("i"), random.Random(seed)
        markers = shape.form.reasoning and "reasoning" in shape.start and shape.form.reasoning.closer
        reply.extend(self.tokenizer.encode(f"Hm.{markers}" if markers else "", False))
        while not (guide.complete(reply) or (reply and reply[-1] in self.eos)):
            allowed = _allowed(guide.mask(reply))
            opening = guide._thought.next_of_opener() if guide._thought and len(allowed) > 1 and not reply else ()
            allowed = [it for it in allowed if it not in opening or shape.form.text.opener]
            assert allowed and len(reply) < 4000, (guide.error, self.text(reply, shape))
            if guide._thought and guide._thought.has_begun and len(allowed) > 200 and not guide._thought.is_over:
                reply.extend(self.tokenizer.encode(shape.form.reasoning.closer, False))
                continue
            closing = [it for it in allowed if it > 255 or self.tokenizer.pieces[it] in b'",]}<\n']
            reply.append(rng.choice(closing if closing and rng.random() < 0.5 else allowed))
        return self.text(reply, shape)


def _allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def parse(shape, chunks, finish_reason="stop"):
    parser = shape.parser()
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    return joined([*events, *parser.feed("", finish_reason)])


def calls_of(parts):
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]


def assistant(calls, content="", reasoning=None):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    calls = [{"id": f"call_{index:024d}", "type": "function", "function": it} for index, it in enumerate(functions)]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def results(message):
    calls = message.get("tool_calls", ())
    return [{"role": "tool", "tool_call_id": it["id"], "content": f"Result{index}"} for index, it in enumerate(calls)]


def written(model, message):
    """The text that the model would write for the template to hold this message, and the shape of that reply."""
    for switch in (True, False):
        fields = {"variables": {"enable_thinking": switch}}
        prompt, (_, shape) = model.prompt(QUESTION, **fields), model.shape(**fields)
        whole = model.prompt([*QUESTION, message], add_generation_prompt=False, **fields)
        rest = whole.removeprefix(prompt if whole.startswith(prompt) else prompt.rstrip())
        if rest != whole and (shape.start == "reply" or shape.form.reasoning.closer in rest):
            tokens = model.tokenizer.encode(rest, False)
            break
    else:  # the prompt ends in something that the finished turn lacks, so the turn begins where a plain one does
        plain = model.prompt([*QUESTION, {"role": "assistant", "content": "~"}], add_generation_prompt=False, **fields)
        tokens, others = (model.tokenizer.encode(it, False) for it in (whole, plain))
        tokens = tokens[next(index for index, token in enumerate(others) if token != tokens[index]) :]
        shape = dataclasses.replace(shape, start="reasoning" if model.text(tokens, shape)[:2] == "I " else "reply")
    return model.text(tokens[1:] if tokens[0] in model.eos else tokens, shape), shape


def check_reading(model, step=1):
    several = model.chats.style(model.chat()).traits.several_calls
    calls = CALLS if several else CALLS[:1]
    for message in (assistant(calls), assistant(calls, reasoning="I think."), assistant([], "Here.", "I think.")):
        text, shape = written(model, message)
        whole = parse(shape, [text])
        assert calls_of(whole) == (calls if message["tool_calls"] else []), (text, whole)
        assert whole.text.strip() == message["content"], (text, whole)
        assert whole.reasoning == ("I think." if "I think." in text else ""), (text, whole)
        assert parse(shape, text) == whole
        for place in range(0, len(text), step):
            assert parse(shape, [text[:place], text[place:]]) == whole
            cut = shape.message(text[:place], "length")
            for call, full in zip(cut.get("tool_calls", ()), whole.calls, strict=False):
                assert call["function"]["name"] == full.name, (text[:place], cut)
            model.prompt([*QUESTION, cut, *results(cut)] if place % 2 and results(cut) else [*QUESTION, cut, *QUESTION])


def check_sending_back(model):
    for message in (assistant(CALLS), assistant(CALLS, "Wait.", "I think.")):
        for more in ([], QUESTION, [{"role": "assistant", "content": "There."}, *QUESTION]):
            prompt = model.prompt([*QUESTION, message, *results(message), *more])
            after = prompt.partition("Where?")[2]
            assert all(it in after for it in ("007", "Result0", "Result1")), prompt
            assert "Finds." in prompt


def check_enforcing(model, seeds=range(3)):
    params, shape = model.shape(tool_choice="required")
    for seed in seeds:
        text = model.sample(params, shape, seed)
        parts = parse(shape, text)
        assert parts.calls and not parts.text and all(call.is_whole for call in parts.calls), (text, parts)
        for name, arguments in calls_of(parts):
            jsonschema.validate(arguments, SCHEMA if name == "find" else {"const": {}})


def main():
    counts = {"pass": [], "fail": [], "render no call": []}
    for path in (it for given in map(Path, sys.argv[1:]) for it in sorted(given.glob("*.jinja")) or [given]):
        model, outcome = Model(path.read_text()), "pass"
        try:
            if model.tokenizer.templates.fault or not model.chats.style(model.chat()).traits.shows_calls:
                outcome = "render no call"
            if not model.tokenizer.templates.fault and (outcome == "pass" or "tool" in path.read_text()):
                for check in (check_reading, check_sending_back, check_enforcing):
                    check(model)
        except (AssertionError, RequestError, ValueError, jsonschema.ValidationError) as error:
            print(f"{path.stem}: {check.__name__}: {type(error).__name__}: {str(error)[-900:]}")
            outcome = "fail" if outcome == "pass" else outcome
        counts[outcome].append(path.stem)
    for outcome, names in counts.items():
        print(f"{len(names)} {outcome}" + ("" if outcome == "pass" else f": {', '.join(names)}"))


if __name__ == "__main__":
    main()
