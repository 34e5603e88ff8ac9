"""Which running sequences give way to one that finds no room to start.

A flow's share is the larger of its parts of the two things that run out: sequences, and tokens of the KV cache.
"""

from collections.abc import Collection, Iterator

from abreast.scheduler.prefill import BY_RANK
from abreast.scheduler.sequence import Flow, Sequence


def victims(newcomer: Sequence, running: Collection[Sequence], max_sequences: int, capacity: int) -> Iterator[Sequence]:
    """First those of a less urgent priority, then those of the flow with the largest share, youngest first.

    That flow keeps its oldest sequence, and a share no smaller than the newcomer's flow will have. So it cannot
    displace the newcomer in its turn.
    """
    own, flows = newcomer.flow, {each.flow for each in running}
    if any(flow.priority > own.priority for flow in flows):
        yield from sorted((each for each in running if each.flow.priority > own.priority), key=BY_RANK)[::-1]
    if flows <= {own} or len(flows) == len(running):
        return
    members: dict[Flow, list[Sequence]] = {own: [newcomer]}
    for sequence in sorted(running, key=BY_RANK):
        if sequence.flow.priority == own.priority:
            members.setdefault(sequence.flow, []).append(sequence)
    tokens = {flow: sum(len(each.tokens) for each in sequences) for flow, sequences in members.items()}

    def share(flow: Flow) -> float:
        return max(len(members[flow]) / max_sequences, tokens[flow] / capacity)

    wanted, others = share(own), [flow for flow in members if flow is not own and len(members[flow]) > 1]
    while others:
        flow = max(others, key=share)
        youngest = members[flow].pop()
        tokens[flow] -= len(youngest.tokens)
        if members[flow] and share(flow) >= wanted:
            yield youngest
        else:
            others.remove(flow)
