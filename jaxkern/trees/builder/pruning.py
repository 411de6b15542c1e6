"""Pruning to a maximum number of leaves, and minimal cost-complexity pruning."""

import numpy as np

from jaxkern.trees.builder.grower import NodeTable


def prune_trees(
    table: NodeTable, split_cost: float, max_leaves: int | None
) -> tuple[NodeTable, np.ndarray]:
    """Return the table without the pruned splits, and the mask of the nodes that are reachable.

    `max_leaves` retains the splits that best-first growth would make. Then each subtree is removed
    whose gain does not exceed `split_cost` times its number of splits.
    """
    child, depth = table.child.copy(), table.nodes.depth
    if max_leaves is not None:
        child[~_select_best_first_splits(table, max_leaves - 1)] = 0
    if split_cost > 0:
        net_gain = np.zeros(len(child))
        for parents in reversed(_group_parents_by_depth(depth, child)):
            subtree_gain = net_gain[child[parents]] + net_gain[child[parents] + 1]
            net_gain[parents] = np.maximum(table.gain[parents] - split_cost + subtree_gain, 0)
        child[net_gain == 0] = 0
    is_reachable = np.ones(len(child), bool)
    if (child != table.child).any():
        is_reachable = depth == 0
        for parents in _group_parents_by_depth(depth, child):
            is_reachable[child[parents]] = is_reachable[child[parents] + 1] = is_reachable[parents]
    return table._replace(child=child), is_reachable


def _select_best_first_splits(table: NodeTable, count: int) -> np.ndarray:
    """Return the mask of the first `count` splits of each tree in best-first order."""
    child, tree, depth = table.child, table.nodes.tree, table.nodes.depth
    levels, is_selected = _group_parents_by_depth(depth, child), np.zeros(len(tree), bool)
    while True:
        # A split's priority is at most that of any ancestor that is not yet selected.
        priority = np.where(is_selected, np.inf, np.where(child > 0, table.gain, -1))
        for parents in levels:
            for children in (child[parents], child[parents] + 1):
                limited = np.minimum(priority[children], priority[parents])
                priority[children] = limited
        order = np.lexsort((depth, -priority, tree))
        ranks = np.arange(len(order)) - np.searchsorted(tree[order], tree[order])
        top = order[(ranks < count) & (priority[order] >= 0)]
        cutoff = np.full(tree.max() + 1, np.inf)
        np.minimum.at(cutoff, tree[top], priority[top])
        # Descendants that inherit the cutoff priority tie, and are ranked in the next iteration.
        is_certain = (priority[top] > cutoff[tree[top]]) | (priority[top] == np.inf)
        is_deferred = ~is_certain & np.isin(top, child[top[~is_certain]][:, None] + [0, 1])
        is_selected[top[~is_deferred]] = True
        if not is_deferred.any():
            return is_selected


def _group_parents_by_depth(depth: np.ndarray, child: np.ndarray) -> list[np.ndarray]:
    """Return the internal nodes of each level, starting with the roots."""
    parents = np.flatnonzero(child)
    parents = parents[np.argsort(depth[parents], stable=True)]
    return np.split(parents, np.flatnonzero(np.diff(depth[parents])) + 1)
