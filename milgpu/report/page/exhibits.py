"""The bags that the page shows, each with its top instances: those that score highest, and the worst mistakes."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from milgpu.core.annotations import takes_annotations
from milgpu.core.arrays import as_array
from milgpu.core.dataset import Dataset
from milgpu.core.labels import is_unknown
from milgpu.core.targets import Target
from milgpu.evaluation.decisions import margins
from milgpu.evaluation.importance import features_of
from milgpu.evaluation.results import Predictions, Result, join_folds
from milgpu.learners.base import BagClassifier
from milgpu.report.cells import Cells, embedding_of, readable
from milgpu.report.page import pictures
from milgpu.report.page.figures import number
from milgpu.report.review import Reason, Scored, highest_columns

TOP_BAGS = 10
MISTAKES = 3  # of each kind
INSTANCES = 3  # of each bag
MOST_COLUMNS = 12
IN_WORDS = {"0": "negative", "False": "negative", "1": "positive", "True": "positive"}
LEAST_SHOWN = 0.03  # of the largest reason on the page
FEWEST_WORDS = 5  # in the mean, of a column that is shown as running text


class Nouns(NamedTuple):
    """What a reader calls a bag and an instance."""

    bag: str
    instance: str


def nouns_of(data: Dataset) -> Nouns:
    """Molecules and slides go by their own names."""
    if data.conformers is not None:
        return Nouns("molecule", "conformer")
    if data.tilings:
        return Nouns("slide" if data.source_bags is None else "case", "tile")
    return Nouns("bag", "instance")


@dataclass
class Instance:
    """One instance, as it is shown.

    Attributes
    ----------
    index, place : int
        Among the data's instances, and within its bag.
    score : float
    name, row, truth : str or None
        Its id, its row in the user's table, and its label, as far as they are known.
    source : (str, int) or None
        Where bags were merged, the one that it comes from, and its place there.
    cells, texts : dict from str to str
        Its short cells, and those of running text.
    reasons : list of Reason
    picture : str or None
    on_map : (float, float) or None
    """

    index: int
    place: int
    score: float
    name: str | None = None
    row: str | None = None
    truth: str | None = None
    source: tuple[str, int] | None = None
    cells: dict[str, str] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    reasons: list[Reason] = field(default_factory=list)
    picture: str | None = None
    on_map: tuple[float, float] | None = None


@dataclass
class Bag:
    """One bag, as it is shown.

    Attributes
    ----------
    name, prediction : str
    truth : str or None
    is_right : bool or None
        None unless its label is known, and is a class or several.
    score : float
    size : int
    scored_for : str or None
        Of several classes or labels, the one that its scores are for.
    instances : list of Instance
    map : Map or None
    formula : str or None
        The picture of a molecule.
    """

    name: str
    prediction: str
    truth: str | None
    is_right: bool | None
    score: float
    size: int
    scored_for: str | None
    instances: list[Instance]
    map: pictures.Map | None = None
    formula: str | None = None


class Exhibits:
    """Chooses the bags of a result that are shown, and gathers what is known of them.

    Attributes
    ----------
    top : list of Bag
    mistakes : dict from str to list of Bag
        By their kind, as in `worst_mistakes`.
    n_bags, n_instances, n_flagged : int
        Of all that were scored. The last counts the bags with a score above zero.
    n_features : int
        The user's columns that the model sees.
    named_features : list of str
        Those of them that mean something to a reader.
    has_reasons, are_exact, are_of_fold_models : bool
        Of the instances' reasons.
    """

    def __init__(self, result: Result, model: BagClassifier | None) -> None:
        self._result = result
        self._data = result.data
        features = features_of(result.data.bags)
        self._embedding = embedding_of(features)
        self.n_features = len(features)
        self.named_features = [name for name in readable(features) if name not in self._embedding]
        self._bags = join_folds(result, "bag", 0).once_each()
        scores = self._bags.scores["bag"].reshape(len(self._bags.indices), -1)
        columns = highest_columns(scores)
        top = _top_places(result.target, scores.max(1), columns)
        mistakes = worst_mistakes(result.target, self._bags)
        if result.target.has_several_labels:  # a mistake is shown for the label that is wrong
            for kind, places in mistakes.items():
                errors = _errors(result.target, self._bags.codes[places], scores[places])
                columns[places] = errors.argmin(1) if kind == "missed" else errors.argmax(1)
        self._scored = Scored.held_out(result, columns)
        self._bag_scores = scores[np.arange(len(scores)), columns]
        self.n_bags = len(scores)
        self.n_instances = len(self._scored.instances)
        self.n_flagged = int(np.count_nonzero(scores.max(1) > 0))

        shown = {place: self._bag(place) for place in np.concatenate([top, *mistakes.values()]).astype(int).tolist()}
        self.top = [shown[place] for place in top]
        self.mistakes = {kind: [shown[place] for place in places] for kind, places in mistakes.items() if len(places)}

        instances = [instance for bag in shown.values() for instance in bag.instances]
        self._add_cells(instances)
        self._add_molecules(list(shown.values()))
        has_pictures = any(instance.picture for instance in instances)
        if has_pictures:
            _shorten_captions(list(shown.values()), {feature.name for feature in features})
        self.are_of_fold_models = all(fold.model is not None for fold in result.folds)
        self.are_exact = True
        if not has_pictures:  # whose features mean nothing to a reader
            self._add_reasons(instances, model)
            self._drop_idle_reasons(instances)
        self.has_reasons = any(instance.reasons for instance in instances)

    def _bag(self, place: int) -> Bag:
        """The one at this place among those that were scored."""
        data = self._data
        target = self._result.target
        index = int(self._bags.indices[place])
        codes, scores = self._bags.codes[[place]], self._bags.scores["bag"][[place]]
        rows = data.bags.rows_of([index])
        own_scores = self._scored.scores_of(rows)
        best = np.argsort(-own_scores, kind="stable")[:INSTANCES].tolist()
        truth = _truth_in_words(target, codes)
        bag = Bag(
            name=str(data.bag_ids[index]),
            prediction=_label_in_words(target, target.evidence(scores).prediction),
            truth=truth,
            is_right=None if truth is None or not target.is_categorical else not _errors(target, codes, scores).any(),
            score=float(self._bag_scores[place]),
            size=len(rows),
            scored_for=str(target.output_names[self._scored.columns[place]]) if target.needs_one_vs_rest else None,
            instances=[Instance(int(rows[own]), own, float(own_scores[own])) for own in best],
        )
        if data.coords is not None:
            self._add_slide(bag, rows, own_scores)
        return bag

    def _add_slide(self, bag: Bag, rows: np.ndarray, scores: np.ndarray) -> None:
        """The tiles of a bag's top instances, and the map of the slide that has the first."""
        data = self._data
        assert data.coords is not None
        coords = data.coords[rows]
        slides = np.full(len(rows), bag.name) if data.source_bags is None else data.source_bags[rows].astype(str)
        is_placed = np.isfinite(coords).all(1)
        placed = [instance for instance in bag.instances if is_placed[instance.place]]
        for name in dict.fromkeys(slides[instance.place] for instance in placed):
            own = [instance for instance in placed if slides[instance.place] == name]
            corners = coords[[instance.place for instance in own], :2]
            for instance, tile in zip(
                own, pictures.tiles(name, (data.tilings or {}).get(name), corners) or (), strict=False
            ):
                instance.picture = tile
        on_map = np.flatnonzero(is_placed & (slides == slides[bag.instances[0].place]))
        if len(on_map) > INSTANCES:
            neutral = 0.0 if self._result.target.is_categorical else float(np.median(scores))
            bag.map = pictures.score_map(coords[on_map], scores[on_map], neutral)
            for instance in placed:
                if instance.place in on_map:
                    instance.on_map = tuple(bag.map.places[np.searchsorted(on_map, instance.place)])

    def _add_cells(self, instances: list[Instance]) -> None:
        """Each instance's names and cells. Of the columns that the user has left out, only running text is shown."""
        data = self._data
        indices = np.array([instance.index for instance in instances])
        cells = Cells(data, indices)
        table = cells.table()
        names = None if data.instance_ids is None else list(map(str, data.instance_ids[indices]))
        if names is not None and _is_running_text(names):
            table, names = {"text": names} | table, None
        texts = [name for name, column in table.items() if _is_running_text(column)][:MOST_COLUMNS]
        ignored = data.source_table.ignored if data.source_table else ()
        hidden = {*texts, *ignored, *data.bags.schema.outcome_columns, *self._embedding}
        short = [name for name in table if name not in hidden][:MOST_COLUMNS]
        rows = data.rows_in_source(indices)
        labels = data.instance_labels
        shape = data.bags.schema.patch_shape
        patches = None if shape is None else pictures.patches(as_array(cells.singles.x), shape)
        for row, instance in enumerate(instances):
            instance.name = None if names is None else names[row]
            instance.row = None if rows is None else str(rows[row])
            if data.source_bags is not None and data.source_instances is not None:
                instance.source = (str(data.source_bags[instance.index]), int(data.source_instances[instance.index]))
            if labels is not None and labels.ndim == 1 and not is_unknown(labels[[instance.index]])[0]:
                instance.truth = _label_in_words(self._result.target, labels[instance.index])
            instance.cells = {name: table[name][row] for name in short}
            instance.texts = {name: table[name][row] for name in texts}
            if patches is not None and instance.picture is None:
                instance.picture = patches[row]

    def _add_molecules(self, bags: list[Bag]) -> None:
        drawn = pictures.molecules(self._data, [instance.index for bag in bags for instance in bag.instances])
        for bag in bags:
            for instance in bag.instances:
                if instance.index in drawn:
                    bag.formula, instance.picture = drawn[instance.index]

    def _add_reasons(self, instances: list[Instance], model: BagClassifier | None) -> None:
        indices = np.array([instance.index for instance in instances])
        reasons, self.are_exact = self._scored.reasons(self._data, indices, model)
        for instance, own in zip(instances, reasons, strict=True):
            instance.reasons = own

    def _drop_idle_reasons(self, instances: list[Instance]) -> None:
        """Those that are tiny beside the page's others, and those in an embedding of a text that can be read itself."""
        largest = max((abs(reason.share) for instance in instances for reason in instance.reasons), default=0.0)
        has_texts = any(instance.texts for instance in instances)
        embedding = self._embedding if has_texts else set()
        for instance in instances:
            telling = [reason for reason in instance.reasons if abs(reason.share) >= LEAST_SHOWN * largest]
            instance.reasons = [reason for reason in telling if reason.column not in embedding]


def _shorten_captions(bags: list[Bag], features: set[str]) -> None:
    """Under a picture stands only what is no feature, and tells the instances of some bag apart."""
    pairs = [(bag.instances[0], other) for bag in bags for other in bag.instances[1:]]
    differing = {name for first, other in pairs for name, cell in first.cells.items() if other.cells[name] != cell}
    for instance in chain.from_iterable(bag.instances for bag in bags):
        instance.cells = {name: cell for name, cell in instance.cells.items() if name in differing - features}
        instance.texts = {}


def _top_places(target: Target, highest: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The bags with the highest scores. Several classes or labels take turns, so that the easiest does not fill it."""
    order = np.argsort(-highest, kind="stable")
    if target.needs_one_vs_rest:
        turn = np.empty(len(order), np.int64)
        for column in np.unique(columns):
            turn[columns[order] == column] = np.arange(np.count_nonzero(columns == column))
        order = order[np.argsort(turn, kind="stable")]
    return order[:TOP_BAGS]


def worst_mistakes(target: Target, bags: Predictions) -> dict[str, np.ndarray]:
    """By the kind of mistake, the places of the bags that the model got most wrong, the worst first.

    The kinds are "missed" and "false alarm"; "confused" for more classes; and else "too low" and "too high".
    """
    known = np.flatnonzero(target.is_known(bags.codes))
    codes, scores = bags.codes[known], bags.scores["bag"][known]
    if not len(known):
        return {}
    if target.is_categorical:
        errors = _errors(target, codes, scores)
        sizes = {"missed": -errors.min(1), "false alarm": errors.max(1)}
        sizes = {"confused": sizes["missed"]} if target.outputs_compete else sizes
    elif target.has_times:
        risk = np.empty(len(known))
        for fold in np.unique(bags.folds[known]):  # whose models' risks have scales of their own
            own = bags.folds[known] == fold
            risk[own] = rankdata(scores[own]) / (own.sum() + 1)
        had_event, time = codes.T
        excess = risk - rankdata(-time) / (len(time) + 1)
        sizes = {"too low": -excess * had_event, "too high": excess}  # a censored time may have been any longer
    else:
        sizes = {"too low": codes - scores, "too high": scores - codes}
    worst = {kind: np.argsort(-size, kind="stable")[:MISTAKES] for kind, size in sizes.items()}
    return {kind: known[places[sizes[kind][places] > 0]] for kind, places in worst.items()}


def _errors(target: Target, codes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Of shape (bags, outputs): how far a score is on the wrong side. It is below 0 for a miss, and 0 where right."""
    labels = target.signal(codes).reshape(len(codes), target.n_outputs)
    leads = margins(target, scores).reshape(labels.shape)
    missed = (labels == 1) & (leads <= 0)
    return np.where(missed, np.minimum(leads, -np.finfo(np.float32).tiny), np.maximum(leads, 0) * (labels == 0))


def _truth_in_words(target: Target, codes: np.ndarray) -> str | None:
    """One bag's label."""
    if not target.is_known(codes)[0]:
        return None
    (code,) = codes
    if target.has_times:
        return f"{'the event at time' if code[0] else 'no event until time'} {number(code[1])}"
    if target.has_several_labels:
        return (
            ", ".join(str(name) for name, has in zip(target.output_names, code, strict=True) if has == 1) or "no label"
        )
    return _label_in_words(target, target.class_names[code]) if target.has_classes else f"{code:.4g}"


def _label_in_words(target: Target, label: Any) -> str:
    """Of two classes, a 1 or a 0 says less to a reader than a word does."""
    text = f"{label:g}" if isinstance(label, float | np.floating) else str(label)
    if not takes_annotations(target):
        return text
    words = dict(zip(map(str, target.class_names), ("negative", "positive"), strict=True))
    return words.get(text, IN_WORDS[text]) if text in IN_WORDS else text


def _is_running_text(cells: list[str]) -> bool:
    lengths = [max(len(cell.split()), len(cell.encode(errors="replace")) // 12) for cell in cells if cell]
    return bool(lengths and np.mean(lengths) >= FEWEST_WORDS)
