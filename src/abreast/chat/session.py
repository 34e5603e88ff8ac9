"""The chat loop and its commands."""

import contextlib
import re
import sys
import time

from abreast.api.sampling_params import SamplingParams
from abreast.chat import terminal
from abreast.chat.conversation import Conversation
from abreast.core.errors import GenerationError, RequestError, did_you_mean
from abreast.core.notices import notice
from abreast.engine import calls
from abreast.engine.engine import Engine

_COMMANDS = {
    "/clear": "forget the conversation",
    "/system": "show the system prompt; /system TEXT sets it, and /system off removes it",
    "/help": "show this list",
    "/exit": "leave (so does Ctrl-D)",
}
_KEYS = "Ctrl-C stops a reply. Alt-Enter starts a new line. Up recalls earlier lines."
_COMMAND = re.compile(r"(/[a-zA-Z]+)(?:\s+(.*))?", re.DOTALL)


def chat(engine: Engine, params: SamplingParams, system: str | None) -> int:
    """Replies go to stdout, and all else to stderr. With piped input, the exit status is 1 if a line failed."""
    conversation, failed = Conversation(engine, params, system), False
    if terminal.interactive():
        _status(f"Chatting with {engine.config.model}. Ctrl-C stops a reply; /help lists the commands.")
    for line in filter(None, terminal.lines()):
        if command := _COMMAND.fullmatch(line):
            if command[1].lower() in ("/exit", "/quit"):
                break
            _run_command(conversation, command[1].lower(), command[2])
            continue
        try:
            _reply(engine, conversation, line.removeprefix("/") if line.startswith("//") else line)
        except (RequestError, GenerationError) as error:
            _status(f"abreast: error: {error}")
            failed = True
        except KeyboardInterrupt:  # one that came just before or after the reply
            terminal.show("\n")
    return int(failed and not terminal.interactive())


def _status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _run_command(conversation: Conversation, name: str, argument: str | None) -> None:
    if name == "/clear":
        conversation.history.clear()
        _status("The conversation is cleared.")
    elif name == "/system":
        if argument:
            conversation.system = None if argument == "off" else argument
        _status(f"The system prompt is: {conversation.system}" if conversation.system else "No system prompt is set.")
    elif name == "/help":
        _status("\n".join([*(f"{command:8} {meaning}" for command, meaning in _COMMANDS.items()), _KEYS]))
    else:
        hint = did_you_mean(name, _COMMANDS)
        _status(f"{name} is not a command.{hint} See /help, or write /{name} to send it as text.")


def _reply(engine: Engine, conversation: Conversation, question: str) -> None:
    request = conversation.ask(question)
    parts: list[str] = []
    began = None
    try:
        with contextlib.closing(calls.stream(engine, request)) as stream:
            for chunk in stream:
                began = began or time.perf_counter()
                parts.append(chunk)
                terminal.show(chunk)
    except KeyboardInterrupt:
        pass  # what was said so far stays in the conversation
    finally:
        terminal.show("\n")
    conversation.history.append((question, "".join(parts)))
    choice = request.choices[0]
    if choice.finish_reason == "length":
        limit = "--max-tokens" if request.max_tokens == request.params.max_tokens else "the end of the context"
        notice(f"the reply was cut at {limit}, after {request.generated} tokens.")
    if terminal.interactive() and began and request.generated > 1:
        speed = (request.generated - 1) / (time.perf_counter() - began)
        stopped = "" if choice.finish_reason else "stopped; "
        reused = f"{choice.sequence.cached} of {request.prompt_length} prompt tokens cached"
        _status(f"[{stopped}{request.generated} tokens, {speed:.1f} tokens/s; {reused}]\n")
