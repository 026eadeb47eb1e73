"""A digest of a graph with cycles, which depends neither on the order of its nodes nor on which of them are shared.

Nodes that nothing tells apart are merged, and the rest are numbered by what tells them apart. Both are Hopcroft's
partition refinement, which takes O(m log n) time for n nodes and m edges.
"""

from __future__ import annotations

import marshal
from collections import defaultdict
from typing import NamedTuple

from blake3 import blake3

from actorflow._format.hashing.tokens import VERSION


class Vertex(NamedTuple):
    label: bytes
    edges: list[tuple[int, int]]  # Each is a place and a target. The members of a set all have one place.

    def renumbered(self, numbers: list[int]) -> Vertex:
        return Vertex(self.label, sorted([(place, numbers[target]) for place, target in self.edges]))


def graph_digest(graph: list[Vertex], root: int) -> bytes:
    """Hash the graph of the vertices in a list, starting from the one at index `root`."""
    while True:  # At most twice: the numbers are canonical once no two nodes have had to be merged.
        numbers = _partition(graph)
        distinct = dict(zip(numbers, graph, strict=True))
        is_minimal = len(distinct) == len(graph)
        graph, root = [distinct[number].renumbered(numbers) for number in range(len(distinct))], numbers[root]
        if is_minimal:
            return blake3(marshal.dumps([root, *map(tuple, graph)], VERSION)).digest()


def _partition(graph: list[Vertex]) -> list[int]:
    """The number of each node's block. Two nodes are in one block if no walk from them finds a difference."""
    ranks = {label: rank for rank, label in enumerate(sorted({vertex.label for vertex in graph}))}
    numbers = [ranks[vertex.label] for vertex in graph]
    blocks: list[set[int]] = [set() for _ in ranks]
    sources: list[list[tuple[int, int]]] = [[] for _ in graph]
    for node, vertex in enumerate(graph):
        blocks[numbers[node]].add(node)
        for place, target in vertex.edges:
            sources[target].append((place, node))
    moved = list(range(len(graph)))
    while moved:
        changes = defaultdict(list)
        for target in moved:
            for place, node in sources[target]:
                changes[node].append((place, numbers[target]))
        splits: dict[int, dict[tuple[tuple[int, int], ...], set[int]]] = defaultdict(lambda: defaultdict(set))
        for node, edges in changes.items():
            splits[numbers[node]][tuple(sorted(edges))].add(node)
        moved = []
        for number, split in sorted(splits.items()):
            pieces = [split[edges] for edges in sorted(split)]
            blocks[number].difference_update(*pieces)
            # The largest piece keeps the number, so a node that moves has at least halved its block.
            blocks[number], *others = sorted([blocks[number], *pieces], key=len, reverse=True)
            for piece in filter(None, others):
                for node in piece:
                    numbers[node] = len(blocks)
                blocks.append(piece)
                moved += piece
    return numbers
