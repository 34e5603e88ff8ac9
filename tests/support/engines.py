"""Looks inside a running LLM."""

from abreast.core.step import SAMPLE


def script(monkeypatch, llm, tokens):
    """Makes the model say these tokens, and start over when they run out."""
    backend = llm._engine.backend
    run, said = type(backend).run, []

    def scripted(step):
        for index in (step.picks["target"] == SAMPLE).nonzero()[0]:
            step.picks["target"][index] = tokens[len(said) % len(tokens)]
            said.append(index)
        return run(backend, step)

    monkeypatch.setattr(backend, "run", scripted)
    monkeypatch.setattr(llm._engine.scheduler, "drafter", None)  # the script goes by picks, and not by positions


def assert_idle(llm):
    engine = llm._engine
    engine.step()
    engine.scheduler.audit()
    assert not engine.scheduler.running and not engine.scheduler.waiting and not engine.scheduler.pool.holders


def bits(output):
    """All that must be the same, bit for bit."""
    return output.prompt_logprobs, [(each.token_ids, each.text, each.logprobs) for each in output.outputs]
