"""What ties bags together, so that no fold may part them: a group, one name spelt in two ways, and copied rows."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from milgpu.core.bags import FEW_ROWS, Bags, SparseBags
from milgpu.core.blocks import ascending, block_rows, mixed, row_hashes, run_totals
from milgpu.core.deferred import DeferredBags, blocks_of_bags
from milgpu.core.lazy import LazyBags
from milgpu.core.sparse import sketch

FEWEST_GROUPS = 10  # that must remain, if copies are to join the user's groups
MOST_HOLDERS = 32  # a row that more bags hold says nothing about any two of them
FREE_BYTES = 2**26  # of bags on disk that may be read in vain, besides a share of all
SHARE_READ = 0.05
# A final ".0", leading zeros, and separators. One between two digits stays, since 1-11 is not 11-1, and so do a minus
# sign and the zeros after a decimal point.
_SPELLING = re.compile(r"\.0+$|0(?<!\d0)(?<!\d\.0)0*(?=\d)|(?!^-\d)[-_ ](?:(?<!\d.)|(?!\d))", re.MULTILINE)


def tied_groups(bags: Bags, groups: np.ndarray | None) -> np.ndarray | None:
    """The groups that folds must keep whole: the user's, joined wherever something else ties their bags.

    Bags are tied if they are copies or near copies (see `copies`), or if their ids or their groups are one name spelt
    in two ways. Copies do not join a few large groups, such as hospitals, which would leave too few for folds.

    Parameters
    ----------
    bags : Bags
    groups : ndarray of shape (bags,) or None

    Returns
    -------
    ndarray of shape (bags,) or None
        `groups` itself, if nothing else ties bags. A joined group has the name of its first group, or of its first bag.
    """
    return joined_groups(bags, groups, same_bags(bags))


def joined_groups(bags: Bags, groups: np.ndarray | None, same: np.ndarray | None) -> np.ndarray | None:
    """`tied_groups`, given the result of `same_bags`."""
    if groups is None:
        if same is None:
            return None
        are_names = len(set(bags.ids.tolist())) == len(bags)
        return bags.ids[same] if are_names else same
    first = same_groups(bags, groups)
    if same is not None:
        joined = connected([first, same])
        counts = np.bincount(joined)
        if np.count_nonzero(counts) >= FEWEST_GROUPS and 2 * counts.max() <= len(bags):
            first = joined
    return groups if (groups[first] == groups).all() else groups[first]


def same_bags(bags: Bags, structures: np.ndarray | None = None) -> np.ndarray | None:
    """For each bag, the index of the first that has its id, its rows or its structure. None if each stands alone."""
    parts_copies = bags.schema.options.get("without_copies") or bags.schema.allow_overlap
    first = np.arange(len(bags)) if parts_copies else copies([bags])
    if structures is not None and not parts_copies:
        first = connected([first, structures])
    if bags.has_own_ids:
        namesakes = same_names(bags.ids)
        if _are_enough(namesakes) and (namesakes != np.arange(len(bags))).any():
            first = connected([first, namesakes])
    return None if (first == np.arange(len(bags))).all() else first


def _are_enough(first: np.ndarray) -> bool:
    """Whether some sets of equal bags are too many to be mere kinds of bag."""
    return int(np.count_nonzero(first == np.arange(len(first)))) >= min(FEWEST_GROUPS, len(first) / 4)


def same_groups(bags: Bags, groups: np.ndarray) -> np.ndarray:
    """`same_names` for the groups of some bags. A scaffold is a SMILES, which means another molecule in capitals."""
    return first_equal(groups.astype(str)) if bags.schema.options.get("group") == "scaffold" else same_names(groups)


def same_names(names: np.ndarray) -> np.ndarray:
    """For each name, the index of the first that is the same but for its spelling.

    Examples
    --------
    >>> same_names(np.array(["D7", "7", "d-07", "7.0", "007", "70"]))
    array([0, 1, 0, 1, 1, 5])
    >>> same_names(np.array(["1", "-1", "1.5", "1.05", "1.005", "01.5"]))
    array([0, 1, 2, 3, 4, 2])
    """
    if names.dtype.kind in "biuf":
        return first_equal(names)
    text = "\n".join(str(name).strip().replace("\n", " ") for name in names.tolist())
    keys = _SPELLING.sub("", unicodedata.normalize("NFKC", text).casefold()).split("\n")
    first: dict[str, int] = {}
    return np.array([first.setdefault(key, index) for index, key in enumerate(keys)])


def connected(columns: Sequence[np.ndarray]) -> np.ndarray:
    """For each bag, the index of the first that a chain of equal values in some columns, each (bags,), leads to."""
    n_bags = len(columns[0])
    sources = np.tile(np.arange(n_bags), len(columns))
    targets = np.concatenate([first_equal(column) for column in columns])
    graph = scipy.sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), (n_bags, n_bags))
    return first_equal(connected_components(graph, directed=False)[1])


def first_equal(values: np.ndarray) -> np.ndarray:
    """For each value, the index of the first that equals it."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def copies(sets: Sequence[Bags]) -> np.ndarray:
    """For each bag of some sets, one set after another, the index of the first bag of which it is a copy, or its own.

    A copy has the same rows in any order, and a near copy has at least half of the smaller bag's rows. Neither counts
    if chance explains it, as it does for small bags of discrete features. Of bags on disk only copies are found.
    """
    on_disk = [bags for bags in sets if isinstance(bags, LazyBags)]
    if len(on_disk) == len(sets):
        return _copies_on_disk(on_disk)
    if any(isinstance(bags, DeferredBags) for bags in sets):
        blocks = (block for bags in sets for _, block in blocks_of_bags(bags))
        first = first_equal(np.concatenate([run_totals(mixed(_row_hashes(own.x)), own.sizes) for own in blocks]))
        return first if _are_enough(first) else np.arange(len(first))
    are_sparse = any(isinstance(bags, SparseBags) for bags in sets)
    matrices = [sketch(bags.matrix) if are_sparse else bags.x.detach() for bags in sets]
    sizes = np.concatenate([bags.sizes for bags in sets])
    alone = np.arange(len(sizes))
    hashes = _hashes_if_repeated(matrices, sizes)
    if hashes is None:
        return alone
    _, first_rows, kind_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    entries = (np.ones(len(hashes), np.int64), (np.repeat(alone, sizes), kind_of_row))
    counts = scipy.sparse.csr_array(entries)  # (bags, distinct rows)
    needed = 2 * math.log(len(sizes)) + 3  # so that chance ties a pair of bags in few data sets
    sample = np.sort(first_rows[first_rows < len(matrices[0])][:256])
    first = _exact_copies(counts, matrices[0][torch.from_numpy(sample)], needed)
    # Where rows repeat within bags, as a molecule's atoms do, bags that are merely alike share rows.
    rows_are_discrete = np.mean(counts.data > 1) > 0.2
    return first if rows_are_discrete else _with_near_copies(first, counts, needed)


def _hashes_if_repeated(matrices: list[Tensor], sizes: np.ndarray) -> np.ndarray | None:
    """A hash of each row of some matrices, equal only for equal rows. None if no bag repeats half of its rows.

    A few columns show that most rows are unique, and only the others are read in full. It all happens on their device.
    """
    home = matrices[0].device if sizes.sum() > FEW_ROWS else torch.device("cpu")
    some_columns = slice(None, None, math.ceil(matrices[0].shape[1] / 4))
    hashes = torch.cat([_row_hashes(x[:, some_columns]).to(home) for x in matrices])
    repeated = _repeated_rows(hashes, sizes)
    if repeated is None:
        return None
    start = 0
    for x in matrices:
        rows = repeated[start : start + len(x)].nonzero()[:, 0]
        for some in rows.split(block_rows(x)) if len(rows) else ():
            hashes[start + some] = _row_hashes(x.index_select(0, some.to(x.device))).to(home)
        start += len(x)
    return None if _repeated_rows(hashes, sizes) is None else hashes.cpu().numpy().view(np.uint64)


def _repeated_rows(hashes: Tensor, sizes: np.ndarray) -> Tensor | None:
    """A mask of the rows whose hash occurs twice. None if those are under half of every bag."""
    in_order = ascending(hashes)
    twice = in_order[1:][in_order[1:] == in_order[:-1]]
    if 2 * len(twice) < sizes.min():
        return None
    repeated = twice[torch.searchsorted(twice, hashes).clamp_max_(len(twice) - 1)] == hashes
    return repeated if (2 * run_totals(repeated, sizes) >= sizes).any() else None


def _exact_copies(counts: scipy.sparse.csr_array, sample: Tensor, needed: float) -> np.ndarray:
    """`copies`, from how often each bag holds each distinct row, and from a sample of the distinct rows.

    The evidence for a copy is minus the logarithm of the chance that another bag would hold its rows as often.
    """
    starts = counts.indptr[:-1]
    alone = np.arange(len(starts))
    entries = counts.indices * (counts.data.max() + 1) + counts.data  # a row, and how often the bag holds it
    first = first_equal(np.add.reduceat(mixed(torch.from_numpy(entries).long()).numpy(), starts))
    is_first = first == alone
    if is_first.all():
        return alone
    n_rows = np.diff(counts.indptr)
    kind_of_entry = np.unique(entries, return_inverse=True)[1]
    holders = np.bincount(kind_of_entry, np.repeat(is_first, n_rows))[kind_of_entry]
    evidence = np.add.reduceat(np.log(is_first.sum() / holders), starts)
    if 4 * counts.shape[1] >= counts.nnz:  # rows seldom repeat, so their values can vouch even for a bag of one
        evidence = np.maximum(evidence, _surprise_of_equal_rows(sample))
    # The more copies there are, the less evidence each needs, as in the procedure of Benjamini and Hochberg.
    ranked = np.sort(evidence[~is_first])[::-1]
    convincing = ranked[ranked > needed - np.log(np.arange(1, len(ranked) + 1))]
    return np.where(evidence >= convincing.min(initial=np.inf), first, alone)


def _surprise_of_equal_rows(sample: Tensor) -> float:
    """Minus the logarithm of the chance that two rows agree in every feature, if the features are independent."""
    values = np.sort(sample.cpu().double().numpy(), axis=0)
    places = np.arange(len(values))[:, None]
    is_new = np.diff(values, axis=0, prepend=np.inf) > 0
    equal_pairs = (places - np.maximum.accumulate(places * is_new)).sum(0)
    return float(np.log((math.comb(len(values), 2) + 1) / (equal_pairs + 1)).sum())


def _with_near_copies(first: np.ndarray, counts: scipy.sparse.csr_array, needed: float) -> np.ndarray:
    """Join to the exact copies the bags that share half of their rows, if few other bags hold those."""
    originals = np.flatnonzero(first == np.arange(len(first)))
    holds = counts[originals].sign()
    n_rows = np.diff(holds.indptr)
    holders = np.bincount(holds.indices, minlength=holds.shape[1])
    is_rare = (holders > 1) & (holders <= MOST_HOLDERS)
    rare = holds[:, is_rare]
    surprises = np.log(len(originals) / (holders[is_rare] - 1)) - 1  # less the freedom of which rows are shared
    # The real part counts the rows that two bags share, and the imaginary part adds up their evidence.
    pairs = scipy.sparse.triu((rare * (1 + 1j * surprises)) @ rare.T, 1).tocsr().tocoo()
    are_near = (2 * pairs.data.real >= np.minimum(n_rows[pairs.row], n_rows[pairs.col])) & (pairs.data.imag > needed)
    return _in_blocks(first, originals[pairs.row[are_near]], originals[pairs.col[are_near]])


def _in_blocks(first: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Join pairs of bags. A long chain, as of the overlapping windows of one recording, is cut into blocks."""
    most = max(len(first) // FEWEST_GROUPS, 4)
    block_of = first.copy()
    members = {bag: [bag] for bag in np.union1d(left, right).tolist()}
    for one, other in zip(left.tolist(), right.tolist(), strict=True):
        kept, merged = sorted((block_of[one], block_of[other]))
        if kept != merged and len(members[kept]) + len(members[merged]) <= most:
            block_of[members[merged]] = kept
            members[kept] += members.pop(merged)
    return block_of[first]


def _copies_on_disk(sets: Sequence[LazyBags]) -> np.ndarray:
    """`copies` of bags on disk. Only those of one shape are read: all whose ends agree, and others within a budget."""
    places = [(bags.cache, number) for bags in sets for number in bags.numbers.tolist()]
    stored = [own_cache.bags[number] for own_cache, number in places]
    shapes = Counter(bag.shape for bag in stored)
    ends = Counter((bag.shape, bag.checksum) for bag in stored)
    budget = FREE_BYTES + SHARE_READ * sum(4 * math.prod(bag.shape) for bag in stored)
    first = np.arange(len(stored))
    seen: dict[int, int] = {}
    for index in sorted(range(len(stored)), key=lambda index: (shapes[stored[index].shape], stored[index].shape)):
        bag = stored[index]
        if shapes[bag.shape] > 1 and (budget > 0 or ends[bag.shape, bag.checksum] > 1):
            own_cache, number = places[index]
            if number not in own_cache.row_digests:
                own_cache.row_digests[number] = int(mixed(_row_hashes(own_cache.first_reading(number))).sum())
            first[index] = seen.setdefault(own_cache.row_digests[number], index)
            budget += 4 * math.prod(bag.shape) * (-1 if first[index] == index else 1)
    return first if _are_enough(first) else np.arange(len(stored))


def _row_hashes(x: Tensor) -> Tensor:
    return row_hashes(x, lambda block: block if block.dtype == torch.float64 else block.float())
