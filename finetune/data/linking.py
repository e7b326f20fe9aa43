"""Grouping by key, and connected components of rows that share keys."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np


def group_by_key[K, T](items: Iterable[T], keys: Iterable[K]) -> defaultdict[K, list[T]]:
    """Return the items of each key, in their original order. `keys` has one key for each item."""
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return groups


def find_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component. `edges` has shape (n, 2)."""
    if not len(edges):
        return np.arange(node_count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), edges.T), (node_count, node_count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def link_by_keys(*columns: Sequence[Hashable]) -> np.ndarray:
    """Return each row's component. Equal keys in any column link rows, except None."""
    edges = []
    for keys in columns:
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key is not None and first_rows.setdefault(key, row) != row:
                edges.append((row, first_rows[key]))
    return find_components(np.array(edges), len(columns[0]))


def join_keys(first: Sequence[str | None], second: Sequence[str | None]) -> list[str | None]:
    """Return for each row the least key of its component, or None if it has neither key."""
    # The prefixes keep equal keys in the two columns distinct.
    keys = [f"1:{a}" if a else b and f"2:{b}" for a, b in zip(first, second, strict=True)]
    components = link_by_keys(first, second).tolist()
    members = group_by_key(keys, components)
    least_keys = {index: min(filter(None, members[index]), default=None) for index in members}
    return [least_keys[component] for component in components]


def sum_earlier_in_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each image, the sum of `values` over the earlier images of its group."""
    order = np.argsort(groups, kind="stable")
    totals, sums = values[order].cumsum() - values[order], np.empty(len(values))
    sums[order] = totals - totals[np.searchsorted(groups[order], groups[order])]
    return sums
