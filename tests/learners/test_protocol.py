"""What a learner's class says of it, and what a subclass may rely on."""

import inspect
import statistics

import numpy as np
import pytest

import milgpu
from milgpu import BagSearchCV, InputError
from milgpu.core.segments import bag_mean
from milgpu.core.targets import Regression, Survival
from milgpu.fitting.jobs import Fit, Job, Plan, Plans
from milgpu.learners import ABMIL, LEARNERS, MILR, SIL, CitationKNN, Learner, MIGraph
from milgpu.learners.base import Capabilities, Solution, Task
from tests.helpers import SMALL, planted, with_target

DATA = planted(40)
SPLITS = [(np.arange(20), np.arange(20, 40))]


class FirstFeature(Learner):
    def _fit(self, bags, y, **given):
        self.given_ = sorted(given)

    def _score_instances(self, bags):
        return bags.x[:, 0]


def test_fit_takes_the_same_arguments_in_every_learner():
    assert len({str(inspect.signature(kind.fit)) for kind in (*LEARNERS.values(), BagSearchCV)}) == 1


def test_the_usual_learner_has_at_most_four_of_our_classes_above_it():
    depths = [sum(own.__module__.startswith("milgpu") for own in kind.__mro__) for kind in LEARNERS.values()]
    assert statistics.median(depths) <= 4


@pytest.mark.parametrize("name", LEARNERS)
def test_an_empty_subclass_can_do_all_that_its_parent_can(name):
    parent = LEARNERS[name]
    assert type("Mine", (parent,), {}).capabilities == parent.capabilities
    assert not parent.capabilities.through_fit


def test_every_learner_with_a_batch_solver_is_batched():
    solvers = [kind for kind in LEARNERS.values() if getattr(kind, "fit_batch", Learner.fit_batch) != Learner.fit_batch]
    assert len(solvers) > 15
    for kind in solvers:
        assert set(kind.capabilities.batched) <= set(kind().get_params()), kind


def test_the_record_and_not_the_signature_says_what_fit_gets():
    known = {"sample_weight": np.ones(40), "groups": np.arange(40) // 2}
    with pytest.raises(InputError, match="no meaning for bag weights"):
        FirstFeature().fit(DATA.bags, DATA.labels, **known)
    assert FirstFeature().fit(DATA.bags, DATA.labels, groups=known["groups"]).given_ == []
    asking = type("Asking", (FirstFeature,), {"capabilities": Capabilities(weights=True, groups=True)})
    assert asking().fit(DATA.bags, DATA.labels, **known).given_ == ["groups", "sample_weight"]


def test_the_record_says_which_targets_are_taken():
    data = with_target("regression")
    with pytest.raises(InputError, match="FirstFeature does not take target=regression"):
        FirstFeature().fit(data.bags, data.labels)
    taking = type("Taking", (FirstFeature,), {"capabilities": Capabilities().extended(targets=[Regression])})
    assert taking().fit(data.bags, data.labels).target_.units[0] == pytest.approx(data.labels.mean())


def test_one_name_is_not_taken_for_a_list_of_letters():
    with pytest.raises(InputError, match=r"such as \['alpha'\]"):
        Capabilities(batched="alpha")


@pytest.mark.parametrize("parent", [SIL, MILR, MIGraph])
def test_a_search_and_the_cuts_see_a_subclasses_own_scores(parent):
    class Lowered(parent):
        def _score_bags(self, bags):
            return bag_mean(self._score_instances(bags), bags) - 50

    ((held_out,),) = Lowered(scale=None).held_out_scores(DATA.bags, DATA.labels, [{}], SPLITS)
    assert held_out.max() < -40
    assert Lowered().fit(DATA.bags, DATA.labels).score(DATA.bags, DATA.labels) > 0.8


def test_a_subclasses_own_fit_is_called_for_every_fold_with_its_groups():
    seen = []

    class Watched(SIL):
        def fit(self, bags, y, sample_weight=None, *, groups=None, validation=None):
            seen.append(len(set(groups)))
            return super().fit(bags, y, sample_weight, groups=groups, validation=validation)

    milgpu.cross_validate(Watched(), milgpu.Dataset(DATA.bags, DATA.labels, groups=np.arange(40) // 2), 2)
    assert seen == [10, 10]


def test_a_learner_without_a_method_is_told_which():
    with pytest.raises(NotImplementedError, match="must define _fit or fit_batch"):
        Learner().fit(DATA.bags, DATA.labels)
    silent = type("Silent", (Learner,), {"fit_batch": lambda self, bags, tasks: [Solution()]})
    with pytest.raises(NotImplementedError, match="must define _score_instances or _score_bags"):
        silent().fit(DATA.bags, DATA.labels)


@pytest.mark.parametrize("takes_all_at_once", [False, True])
def test_plans_give_their_results_in_order_and_are_made_only_when_needed(takes_all_at_once):
    made = []

    def plans():
        for number, n_jobs in enumerate([2, 0, 1, 0]):
            made.append(number)
            jobs = [Job(None, [0], [0], name=f"{number}.{own}") for own in range(n_jobs)]
            yield Plan(jobs, lambda fits: [fit.model for fit in fits])

    stream = Plans(plans())
    jobs = list(stream.jobs()) if takes_all_at_once else stream.jobs()
    results = stream.results(Fit.of(DATA.bags, job.name) for job in jobs)
    assert next(results) == ["0.0", "0.1"]
    assert made == ([0, 1, 2, 3] if takes_all_at_once else [0])
    assert list(results) == [[], ["2.0"], []]


@pytest.mark.parametrize(("parent", "settings"), [(ABMIL, SMALL), (MILR, {})])
def test_a_new_record_on_a_subclass_changes_no_score(parent, settings):
    data = with_target("classes")
    data.bags.x.mul_(5).add_(100)
    forgetful = type("Mine", (parent,), {"capabilities": Capabilities(batched=["lr" if settings else "C"])})
    ours, theirs = (kind(**settings).fit(data.bags, data.labels) for kind in (parent, forgetful))
    np.testing.assert_allclose(theirs.decision_function(data.bags), ours.decision_function(data.bags), atol=1e-9)


@pytest.mark.parametrize(
    ("parent", "method"), [(CitationKNN, "_score_bags"), (ABMIL, "_fit"), (ABMIL, "_score_bags"), (SIL, "_fit_batch")]
)
def test_a_method_that_would_never_be_called_is_refused(parent, method):
    with pytest.raises(TypeError, match=f"never calls .*{method}"):
        type("Mine", (parent,), {method: lambda self: None})


@pytest.mark.parametrize(("parent", "settings"), [(SIL, {}), (ABMIL, SMALL)])
def test_a_subclasses_own_decision_function_is_measured(parent, settings):
    class Negated(parent):
        def decision_function(self, bags):
            return -super().decision_function(bags)

    plain, negated = (milgpu.cross_validate(kind(**settings), DATA, 2) for kind in (parent, Negated))
    assert negated.metrics["bag_auc"] == pytest.approx(1 - plain.metrics["bag_auc"])
    assert negated.folds[0].scores.keys() == plain.folds[0].scores.keys()


def test_a_model_without_cuts_is_not_scored_before_its_own_fit_returns():
    class Late(FirstFeature):
        def fit(self, *arguments, **named):
            super().fit(*arguments, **named).offset_ = 2.0
            return self

        def _score_instances(self, bags):
            return bags.x[:, 0] - self.offset_

    model = Late(threshold=None, scale=None).fit(DATA.bags, DATA.labels)
    np.testing.assert_allclose(model.instance_scores(DATA.bags), DATA.bags.x[:, 0] - 2)


@pytest.mark.parametrize(
    ("solutions", "message"),
    [
        (lambda bags, tasks: None, "a Solution for each of its 2 tasks"),
        (lambda bags, tasks: [Solution()], "a Solution for each of its 2 tasks"),
        (lambda bags, tasks: [np.zeros(len(bags))] * len(tasks), "a Solution for each of its 2 tasks"),
        (lambda bags, tasks: [Solution(np.zeros(bags.n_instances))] * len(tasks), "a score for each of 40 bags"),
        (lambda bags, tasks: [Solution(bags.x[: len(bags), 0])] * len(tasks), "a NumPy array"),
    ],
)
def test_wrong_solutions_are_refused(solutions, message):
    members = {"capabilities": Capabilities(batched=[]), "fit_batch": staticmethod(solutions)}
    with pytest.raises(InputError, match=message):
        type("Mine", (FirstFeature,), members)().fit(DATA.bags, DATA.labels)


def test_a_search_does_not_rank_by_a_solvers_scores_that_are_not_finite():
    def fit_batch(self, bags, tasks):
        return [Solution(np.full(len(bags), np.nan)) for _ in tasks]

    kind = type("Mine", (FirstFeature,), {"capabilities": Capabilities(batched=[]), "fit_batch": fit_batch})
    assert BagSearchCV(kind(), [{}], 2).fit(DATA.bags, DATA.labels).best_score_ > 0.9


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda bags: {"instance": bags.x[:, 0]}, r"bag scores of shape \(\d+,\), but gave none"),
        (lambda bags: {"bag": bags.x[:, 0]}, r"bag scores of shape \(\d+,\), but gave the shape"),
        (lambda bags: {"bag": bag_mean(bags.x[:, :1], bags)}, r"but gave the shape \(\d+, 1\)"),
    ],
)
def test_scores_of_the_wrong_shape_are_refused(scores, message):
    kind = type("Mine", (FirstFeature,), {"compute_scores": lambda self, bags, levels: scores(bags)})
    with pytest.raises(InputError, match=message):
        kind(threshold=None).fit(DATA.bags, DATA.labels)


def test_a_misspelt_batched_parameter_or_a_target_by_name_is_refused():
    with pytest.raises(InputError, match="no parameter 'gama'"):
        type("Mine", (SIL,), {"capabilities": SIL.capabilities.extended(batched=["gama"])})().fit(DATA.bags, DATA.y)
    with pytest.raises(InputError, match="such as Regression"):
        Capabilities(targets=["regression"])


def test_a_task_has_codes_for_survival():
    data = with_target("survival", 10)
    codes = Survival.from_labels(data.labels).encode(data.labels)
    own = Task(None, np.arange(6), None, codes[:6]).codes(data.bags)
    np.testing.assert_array_equal(own, np.vstack([codes[:6], np.zeros((4, 2))]))
