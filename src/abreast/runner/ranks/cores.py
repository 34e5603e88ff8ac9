"""How the ranks of one host divide its cores."""

import os
from typing import NamedTuple

from abreast.core.sizes import split
from abreast.system import host


class Allotment(NamedTuple):
    cpus: list[int]
    """To pin the rank to. Empty if that is better left to the system."""
    threads: int
    crowded: bool = False
    """There are more ranks than cores."""


def allot(index: int, ranks: int) -> Allotment:
    """This rank's share of the host: whole cores, and in one NUMA node unless it has several nodes to itself."""
    cores, budget = host.cores(), host.default_threads()
    if ranks > budget:
        return Allotment([], 1, crowded=True)
    by_node: dict[int, list[list[int]]] = {}
    for core in cores:
        by_node.setdefault(host.numa_node(core[0]), []).append(core)
    nodes = [by_node[node] for node in sorted(by_node)]
    if ranks <= len(nodes):
        own = [core for node in split(len(nodes), ranks)[index] for core in nodes[node]]
    else:
        counts = [1] * len(nodes)
        for _ in range(ranks - len(nodes)):
            counts[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (counts[node] + 1))] += 1
        shares = [(node, part) for node, count in zip(nodes, counts, strict=True) for part in split(len(node), count)]
        node, part = shares[index]
        own = node[part.start : part.stop]
    cpus = [cpu for core in own for cpu in core] if hasattr(os, "sched_setaffinity") else []
    return Allotment(cpus, len(own) if budget == len(cores) else min(len(own), budget // ranks))
