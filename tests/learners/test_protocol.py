"""What a learner's class says of it, and what a subclass may rely on."""

import inspect
import statistics

import numpy as np
import pytest

import milgpu
from milgpu import BagSearchCV, InputError
from milgpu.core.segments import bag_mean
from milgpu.core.targets import Regression
from milgpu.fitting.jobs import Fit, Job, Plan, Plans
from milgpu.learners import LEARNERS, MILR, SIL, Learner, MIGraph
from milgpu.learners.base import Capabilities, Solution
from tests.helpers import planted, with_target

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
