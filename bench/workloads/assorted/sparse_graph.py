"""SciPy builds a graph from its edges, then finds components, distances, ranks and triangles."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

NODES, EDGES = 100_000, 300_000


def build(threads):
    def step(i):
        rng = np.random.default_rng(i)
        ends = rng.integers(NODES, size=(2, EDGES), dtype=np.int32)
        graph = sparse.coo_array((rng.random(EDGES) + 0.1, ends), shape=(NODES, NODES)).tocsr()
        graph = graph + graph.T
        components, _ = csgraph.connected_components(graph, directed=False)
        distances = csgraph.dijkstra(graph, indices=0)
        walk = graph @ sparse.diags_array(1 / np.maximum(graph.sum(0), 0.1))
        rank = np.full(NODES, 1 / NODES)
        for _ in range(10):
            rank = 0.85 * (walk @ rank) + 0.15 / NODES
        triangles = (graph @ graph).multiply(graph).nnz
        return components + triangles + rank.max() + distances[np.isfinite(distances)].sum()

    return step
