"""A callback does the same to a lone network as to a member of a stack. The oracle is a plain torch loop."""

import copy
import threading

import numpy as np
import pytest
import torch

import milgpu
from milgpu import InputError, nn
from milgpu.runtime import monitor
from milgpu.runtime.randomness import Stream
from milgpu.storage import checkpoints
from milgpu.storage.checkpoints import Store
from milgpu.storage.fingerprint import fingerprint
from milgpu.training import Callback, StepCallback, Trainer
from milgpu.training.feed import Feed
from milgpu.training.fit import fit_alone, fit_together
from milgpu.training.recipe import Recipe
from tests.helpers import planted
from tests.training.test_stacks import small, without_stacks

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


class Kill(Callback):
    def on_epoch_begin(self, trainer):
        if len(trainer.history) == 2:
            raise KeyboardInterrupt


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
    log = Log()
    logs = [trainer.callbacks[-1] for trainer in fit([log], [StopAfter(1), log], [StopBefore(1), log])]
    assert log.calls == []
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
    with pytest.raises(KeyboardInterrupt):
        fit([StopAfter(1)], [Steer(), Log(), Kill()], store=Store(tmp_path, every=0))
    stopped, steered = fit([StopAfter(9)], [Steer(), Log(), Callback()], store=Store(tmp_path, every=0))
    assert len(stopped.history) == 1
    assert steered.callbacks[1].calls == fit([Log()])[0].callbacks[0].calls
    np.testing.assert_allclose(losses_and_norms(steered), steered_by_hand(1), atol=1e-10)


def test_at_the_end_it_sees_the_best_weights(fit):
    class Spoil(Callback):
        """After the first epoch, the network calls every bag positive."""

        @torch.no_grad()
        def on_epoch_begin(self, trainer):
            if len(trainer.history) == 1:
                self.first = copy.deepcopy(trainer.outcome().weights)
            if trainer.history:
                trainer.network.scorer.head.bias.add_(50)

        def on_train_end(self, trainer):
            self.last = trainer.outcome().weights

    (trainer,) = fit([Spoil()], n_validation=6)
    (spoil,) = trainer.callbacks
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


def _freeze(trainer):
    trainer.network.scorer.head.weight.requires_grad_(False)


def _drop(trainer):
    trainer.network.scorer.encoder[2].p = 0.5


def _pool_otherwise(trainer):
    trainer.network.aggregator = nn.MaxAggregator()


def _other_betas(trainer):
    trainer.optimizer.param_groups[0]["betas"] = (0.5, 0.9)


def _other_optimizer(trainer):
    trainer.optimizer = torch.optim.SGD(trainer.network.parameters(), 0.1)


@pytest.mark.parametrize("change", [_freeze, _drop, _pool_otherwise, _other_betas, _other_optimizer])
def test_a_change_that_a_stack_would_not_follow_still_takes_effect(fit, change):
    class Change(Callback):
        def on_epoch_begin(self, trainer):
            if len(trainer.history) == 1:
                change(trainer)

    expected = new_trainers(CPU, [[], [Change()], []])
    with without_stacks():
        for trainer in expected:
            fit_alone(trainer)
    for found, alone in zip(fit([], [Change()], []), expected, strict=True):
        np.testing.assert_allclose(found.loss_history(), alone.loss_history(), atol=1e-10)
    assert np.nanmax(np.abs(expected[1].loss_history() - fit([], [])[1].loss_history())) > 1e-4


class Average(StepCallback):
    """Its state is a module, a scheduler, a dict of tensors and a number; and something that no file holds."""

    def __init__(self):
        self.sums = {}
        self.n_steps = 0

    def on_train_begin(self, trainer):
        self.lock = threading.Lock()
        self.average = torch.optim.swa_utils.AveragedModel(trainer.network)
        self.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 3, 0.5)

    def on_step_end(self, trainer):
        with self.lock:
            self.average.update_parameters(trainer.network)
        self.scheduler.step()
        self.n_steps += 1
        for name, weights in trainer.network.state_dict().items():
            self.sums[name] = self.sums.get(name, 0) + weights

    def on_train_end(self, trainer):
        trainer.network.load_state_dict(self.average.module.state_dict())


def test_a_learner_keeps_what_its_callbacks_leave_and_each_network_has_its_own(tmp_path):
    model = small("ABMIL", callbacks=[Average()], threshold="auto", validation=0).fit(BAGS, Y)
    (average,) = model.callbacks_
    assert (average.n_steps, model.callbacks[0].n_steps) == (3 * 3, 0)
    for name, weights in model.weights_.items():
        np.testing.assert_allclose(weights, average.sums[name] / 9, atol=1e-10)

    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.decision_function(BAGS), model.decision_function(BAGS))
    np.testing.assert_equal(loaded.curves_, model.curves_)
    with pytest.raises(InputError, match="'Average', which were not stored"):
        loaded.fit(BAGS, Y)


def test_the_state_of_a_callback_is_resumed(tmp_path, monkeypatch):
    learner = small("ABMIL", callbacks=[Average()], epochs=4, validation=0)
    expected = copy.deepcopy(learner).fit(BAGS, Y)
    epochs = []
    batches = Trainer.batches

    def killed_once(trainer):
        epochs.append(len(trainer.history))
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return batches(trainer)

    monkeypatch.setattr(Trainer, "batches", killed_once)
    with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path, every=0):
        learner.fit(BAGS, Y)
    with checkpoints.keeping(tmp_path, every=0):
        learner.fit(BAGS, Y)
    assert epochs == [0, 1, 2, 2, 3]
    np.testing.assert_equal(learner.weights_, expected.weights_)
    np.testing.assert_equal(learner.curves_, expected.curves_)
    torch.testing.assert_close(learner.callbacks_[0].sums, expected.callbacks_[0].sums)


def test_a_checkpoint_is_of_one_callbacks_code():
    def rate_of(value):
        class Rate(Callback):
            def on_train_begin(self, trainer):
                trainer.optimizer.param_groups[0]["lr"] = value

        return fingerprint(small("Net", callbacks=[Rate()]))

    assert rate_of(0.1) == rate_of(0.1) != rate_of(0.2)


def test_a_callback_that_cannot_work_is_refused():
    class Mistyped(Callback):
        def on_step_end(self, trainer):
            pass

    class Wordy(Callback):
        def on_epoch_end(self, trainer):
            trainer.history[-1]["mood"] = "fine"

    locked = Log()
    locked.lock = threading.Lock()
    for callbacks, message in [
        ([Mistyped()], "never be called"),
        ([locked], "cannot be copied"),
        ([Log], "instances of"),
        ([Wordy()], "Wordy gave mood the value 'fine'"),
    ]:
        with pytest.raises(InputError, match=message):
            small("Net").set_params(callbacks=callbacks).fit(BAGS, Y)
