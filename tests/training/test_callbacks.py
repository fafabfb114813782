"""A callback does the same to a lone network as to a member of a stack. The oracle is a plain torch loop."""

import copy

import numpy as np
import pytest
import torch

from milgpu import nn
from milgpu.runtime import monitor
from milgpu.runtime.randomness import Stream
from milgpu.storage.checkpoints import Store
from milgpu.training import Callback, Trainer
from milgpu.training.feed import Feed
from milgpu.training.fit import fit_alone, fit_together
from milgpu.training.trainer import Recipe
from tests.helpers import planted
from tests.training.test_stacks import without_stacks

DATA = planted(20)
BAGS = DATA.bags.to("cpu", torch.float64)
Y = DATA.labels.astype(np.int64)
CPU = torch.device("cpu")
EPOCHS = 4


def new_network(seed):
    with Stream(seed).redirected():
        return nn.BagNetwork(nn.MLPScorer(3, (5,)), nn.MeanAggregator()).double()


def new_trainers(device, callbacks, n_validation=0):
    """One for each list of callbacks. A batch holds all the training bags."""
    trainers = []
    for seed, own in enumerate(callbacks):
        recipe = Recipe(EPOCHS, 20, lr=0.1, weight_decay=0.01, patience=9, mixed=False, compile=False, seed=seed)
        data = Feed(BAGS, device, 1000, lambda x: x, reused=True), Y, np.ones(20)
        trainers.append(Trainer(new_network(seed), *data, recipe, np.arange(20) < n_validation, f"fit-{seed}", "", own))
    return trainers


@pytest.fixture(params=["eager", "host stack", "device stack"])
def fit(request):
    """A function from each network's callbacks to the finished trainers."""
    device = request.getfixturevalue("pretend_device") if request.param == "device stack" else CPU

    def fit(*callbacks, store=None, n_validation=0):
        trainers = new_trainers(device, callbacks, n_validation)
        if request.param != "eager":
            fit_together(trainers, store)
            return trainers
        with without_stacks():
            for trainer in trainers:
                fit_alone(trainer, store)
        return trainers

    return fit


class Log(Callback):
    def __init__(self):
        self.calls = []

    def on_train_begin(self, trainer):
        self.calls.append(("begin", len(trainer.history)))

    def on_epoch_begin(self, trainer):
        self.calls.append(("(", len(trainer.history)))

    def on_epoch_end(self, trainer):
        self.calls.append((")", len(trainer.history)))

    def on_train_end(self, trainer):
        self.calls.append(("end", len(trainer.history)))


class StopAfter(Callback):
    def __init__(self, epochs):
        self.epochs = epochs

    def on_epoch_end(self, trainer):
        if len(trainer.history) == self.epochs:
            trainer.stop()


class StopBefore(StopAfter):
    on_epoch_begin = StopAfter.on_epoch_end
    on_epoch_end = Callback.on_epoch_end


class Steer(Callback):
    """Lowers the learning rate, shrinks the weights, and notes their norm."""

    def on_epoch_begin(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] = 0.1 / (1 + len(trainer.history))

    @torch.no_grad()
    def on_epoch_end(self, trainer):
        weight = trainer.network.scorer.head.weight
        trainer.history[-1]["norm"] = float(weight.mul_(0.9).norm())


def steered_by_hand(seed):
    network = new_network(seed)
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=0.01)
    history = []
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(network(BAGS), torch.tensor(Y).double())
        loss.backward()
        optimizer.step()
        history.append([loss.item(), network.scorer.head.weight.detach().mul_(0.9).norm().item()])
    return history


def losses_and_norms(trainer):
    return [[values["loss/training"], values["norm"]] for values in trainer.history]


def test_the_hooks_come_in_order_and_each_network_stops_by_itself(fit):
    logs = [Log(), Log(), Log()]
    fit([logs[0]], [StopAfter(1), logs[1]], [StopBefore(1), logs[2]])
    epochs = [call for epoch in range(EPOCHS) for call in [("(", epoch), (")", epoch + 1)]]
    assert logs[0].calls == [("begin", 0), *epochs, ("end", EPOCHS)]
    assert logs[1].calls == [("begin", 0), *epochs[:2], ("end", 1)]
    assert logs[2].calls == [("begin", 0), *epochs[:3], ("end", 1)]


def test_a_hook_changes_the_rate_and_the_weights_of_its_own_network_only(fit):
    plain, steered = fit([], [Steer()])
    np.testing.assert_allclose(losses_and_norms(steered), steered_by_hand(1), atol=1e-10)
    np.testing.assert_allclose(plain.loss_history(), fit([])[0].loss_history(), atol=1e-10)


def test_its_values_become_curves(fit):
    class Curves(monitor.Monitor):
        def scalar(self, tag, value, step):
            points.setdefault(tag, []).append(value)

    points = {}
    with monitor.watch(Curves()):
        fit([Steer()])
    np.testing.assert_allclose(np.transpose([points["loss/training"], points["norm"]]), steered_by_hand(0), atol=1e-10)


def test_its_values_and_its_stop_are_resumed(fit, tmp_path):
    class Kill(Callback):
        def on_epoch_begin(self, trainer):
            if len(trainer.history) == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit([StopAfter(1)], [Kill(), Steer()], store=Store(tmp_path, every=0))
    log = Log()
    stopped, steered = fit([], [Steer(), log], store=Store(tmp_path, every=0))
    assert len(stopped.history) == 1
    assert log.calls[0] == ("begin", 2)
    np.testing.assert_allclose(losses_and_norms(steered), steered_by_hand(1), atol=1e-10)


def test_at_the_end_it_sees_the_best_weights(fit):
    class Spoil(Callback):
        """After the first epoch, the network calls every bag positive."""

        @torch.no_grad()
        def on_epoch_end(self, trainer):
            if len(trainer.history) == 1:
                self.first = copy.deepcopy(trainer.outcome().weights)
            trainer.network.scorer.head.bias.add_(50)

        def on_train_end(self, trainer):
            self.last = trainer.outcome().weights

    spoil = Spoil()
    (trainer,) = fit([spoil], n_validation=6)
    assert (trainer.best_epoch, len(trainer.history)) == (0, EPOCHS)
    np.testing.assert_equal(spoil.last, spoil.first)


def test_hooks_that_read_no_tensor_cost_no_wait_and_no_upload(pretend_device, counting):
    tallies = []
    for callbacks in ([], [Log(), StopAfter(EPOCHS)]):
        trainers = new_trainers(pretend_device, [callbacks] * 2, n_validation=6)
        with counting() as tally:
            fit_together(trainers)
        tallies.append((tally.waits, tally.uploads))
    assert tallies[0] == tallies[1]
