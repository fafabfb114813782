"""Answers for each group of bags, such as a patient: the mean of its bags' scores."""

from typing import NamedTuple

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.labels import differs


class GroupAnswers(NamedTuple):
    """Some groups' ids, the codes of their labels, and their scores. Each has a row for each group."""

    ids: np.ndarray
    truth: np.ndarray
    scores: np.ndarray


def in_measured_groups(data: Dataset, truth: np.ndarray) -> np.ndarray | None:
    """A mask of the bags whose group has one label.

    It is None if no group has two bags, or if the label is not the groups', since most of those have several.
    """
    if data.groups is None or data.labels is None:
        return None
    _, first_bags, group_of_bag = np.unique(data.groups.astype(str), return_index=True, return_inverse=True)
    is_mixed = np.bincount(group_of_bag, differs(truth, truth[first_bags[group_of_bag]])) > 0
    has_several = np.bincount(group_of_bag) > 1
    return ~is_mixed[group_of_bag] if 2 * is_mixed.sum() < has_several.sum() else None


def by_group(groups: np.ndarray, truth: np.ndarray, scores: np.ndarray) -> GroupAnswers:
    """From the group, the code and the scores of each of some bags, those of each group."""
    _, first_bags, group_of_bag = np.unique(groups.astype(str), return_index=True, return_inverse=True)
    sums = np.zeros((len(first_bags), *scores.shape[1:]))
    np.add.at(sums, group_of_bag, scores)
    return GroupAnswers(groups[first_bags], truth[first_bags], (sums.T / np.bincount(group_of_bag)).T)
