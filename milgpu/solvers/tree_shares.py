"""Shapley's values of a sum of trees, against one reference row.

A coalition of players takes its features from the row, and all other features come from the reference. Where the two
rows part at a node, both ways are followed. So a leaf is reached by the coalitions that hold some a players and lack
some other b, and its value goes to those players alone, with weights that depend only on a and b.

References
----------
Lundberg et al., "From local explanations to global understanding with explainable AI for trees", Nature Machine
Intelligence 2, 2020.
"""

import numpy as np

from milgpu.runtime.compiling import compiled


@compiled(reorder=False, finite=False)
def add_tree_shares(
    shares: np.ndarray,
    x: np.ndarray,
    player_of_column: np.ndarray,
    column_of_node: np.ndarray,
    reference_goes_left: np.ndarray,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    is_leaf: np.ndarray,
    value: np.ndarray,
    gap_goes_left: np.ndarray,
) -> None:
    """Add each player's share in each row's sum of leaves.

    Parameters
    ----------
    shares : ndarray of shape (rows, players)
    x : ndarray of shape (rows, columns)
    player_of_column : ndarray of shape (columns,)
    column_of_node : ndarray of shape (nodes,)
        -1 where all the rows equal the reference in the node's feature.
    reference_goes_left : bool ndarray of shape (nodes,)
    roots, left, right, is_leaf, value, gap_goes_left
        As in a `Forest`.
    """
    # The way to a node is the players that it depends on, each with whether it is in the coalition.
    players = np.empty(shares.shape[1] + 1, np.int64)
    is_in = np.empty(len(players), np.bool_)
    waiting = np.empty((len(players), 2), np.int64)  # a node, and the length of the way to it
    for row in range(len(x)):
        for root in roots:
            node, length, n_waiting = root, 0, 0
            while True:
                while not is_leaf[node]:
                    column = column_of_node[node]
                    of_reference = left[node] if reference_goes_left[node] else right[node]
                    of_row = of_reference
                    if column >= 0:
                        own = x[row, column]
                        goes_left = gap_goes_left[node] if np.isnan(own) else own <= value[node]
                        of_row = left[node] if goes_left else right[node]
                    if of_row == of_reference:
                        node = of_row
                        continue
                    step = 0
                    while step < length and players[step] != player_of_column[column]:
                        step += 1
                    if step == length:  # a new player, first in the coalition and later outside it
                        players[step] = player_of_column[column]
                        is_in[step] = True
                        length += 1
                        waiting[n_waiting, 0] = of_reference
                        waiting[n_waiting, 1] = length
                        n_waiting += 1
                    node = of_row if is_in[step] else of_reference

                a = 0
                for step in range(length):
                    a += is_in[step]
                b = length - a
                weight = value[node]  # times a! b! / (a + b)!
                for step in range(1, a + 1):
                    weight *= step / (b + step)
                for step in range(length):
                    shares[row, players[step]] += weight / a if is_in[step] else -weight / b

                if not n_waiting:
                    break
                n_waiting -= 1
                node, length = waiting[n_waiting, 0], waiting[n_waiting, 1]
                is_in[length - 1] = False
