"""The chat loop and its commands."""

import contextlib
import re
import sys
import time

from abreast.chat import terminal
from abreast.chat.conversation import Conversation
from abreast.chat.model import ChatModel, Reply
from abreast.chat.terminal import status
from abreast.core.errors import GenerationError, RequestError, did_you_mean
from abreast.core.notices import notice

_COMMANDS = {
    "/clear": "forget the conversation",
    "/system": "show the system prompt; /system TEXT sets it, and /system off removes it",
    "/help": "show this list",
    "/exit": "leave (so does Ctrl-D)",
}
_KEYS = "Ctrl-C stops a reply. Alt-Enter starts a new line. Up recalls earlier lines."
_COMMAND = re.compile(r"(/[a-zA-Z]+)(?:\s+(.*))?", re.DOTALL)


def chat(model: ChatModel, system: str | None) -> int:
    """Replies go to stdout, and all else to stderr. With piped input, the exit status is 1 if a line failed."""
    conversation, failed = Conversation(model, system), False
    if terminal.interactive():
        status(f"Chatting with {model.name}. Ctrl-C stops a reply; /help lists the commands.")
    for line in filter(None, terminal.lines()):
        if command := _COMMAND.fullmatch(line):
            if command[1].lower() in ("/exit", "/quit"):
                break
            _run_command(conversation, command[1].lower(), command[2])
            continue
        try:
            _reply(conversation, line.removeprefix("/") if line.startswith("//") else line)
        except (RequestError, GenerationError) as error:
            status(f"abreast: error: {error}")
            failed = True
        except KeyboardInterrupt:  # one that came just before or after the reply
            terminal.show("\n")
    return int(failed and not terminal.interactive())


def _run_command(conversation: Conversation, name: str, argument: str | None) -> None:
    if name == "/clear":
        conversation.history.clear()
        status("The conversation is cleared.")
    elif name == "/system":
        if argument:
            conversation.system = None if argument == "off" else argument
        status(f"The system prompt is: {conversation.system}" if conversation.system else "No system prompt is set.")
    elif name == "/help":
        status("\n".join([*(f"{command:8} {meaning}" for command, meaning in _COMMANDS.items()), _KEYS]))
    else:
        hint = did_you_mean(name, _COMMANDS)
        status(f"{name} is not a command.{hint} See /help, or write /{name} to send it as text.")


def _reply(conversation: Conversation, question: str) -> None:
    reply = conversation.ask(question)
    parts: list[str] = []
    began, thinking = None, False
    try:
        with contextlib.closing(reply.chunks) as chunks:
            for text, is_reasoning in chunks:
                began = began or time.perf_counter()
                if is_reasoning != thinking:
                    status("<think>" if is_reasoning else "\n</think>")
                thinking = is_reasoning
                parts += [] if is_reasoning else [text]
                terminal.show(text, sys.stderr if is_reasoning else sys.stdout)
    except KeyboardInterrupt:
        pass  # what was said so far stays in the conversation
    finally:
        if thinking:
            status("\n</think>")
        terminal.show("\n")
    conversation.history.append((question, "".join(parts)))
    _report(reply, time.perf_counter() - began if began else 0)


def _report(reply: Reply, seconds: float) -> None:
    ending = reply.ending()
    if ending.cut_at:
        notice(f"the reply was cut at {ending.cut_at}, after {ending.tokens} tokens.")
    if terminal.interactive() and seconds and ending.tokens > 1:
        stopped = "" if ending.is_finished else "stopped; "
        reused = "" if ending.cached is None else f"; {ending.cached} of {ending.prompt_tokens} prompt tokens cached"
        status(f"[{stopped}{ending.tokens} tokens, {(ending.tokens - 1) / seconds:.1f} tokens/s{reused}]\n")
