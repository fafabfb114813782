"""Each option of the recipe gives what a plain torch loop gives: alone, in a stack, under graphs, and after a kill."""

import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

import milgpu
from milgpu import InputError, nn
from milgpu.learners import DeepLearner
from milgpu.learners.base import Job, fit_jobs
from milgpu.runtime.randomness import Stream
from milgpu.storage import checkpoints
from milgpu.training import StepCallback
from milgpu.training.augmentation import changed
from milgpu.training.stack import Stack
from milgpu.training.trainer import Trainer
from tests.helpers import planted, with_target
from tests.training.test_graphs import graphed  # noqa: F401
from tests.training.test_stacks import small, without_stacks

DATA = planted(36, shift=1.0)
BAGS = DATA.bags.to("cpu", torch.float64)
Y = DATA.labels
EVERY = np.arange(36)
ASIDE = EVERY >= 24
EPOCHS = 5
BATCH = 7
STEPS = 4  # of an epoch
PLAIN = {"epochs": EPOCHS, "dropout": 0.0, "scale": None, "lr": 0.05, "weight_decay": 0.05, "patience": 2}

OPTIONS = [
    {},
    {"optimizer": "adamw", "weight_decay": 0.5},
    {"schedule": "cosine"},
    {"schedule": "linear", "warmup": 2},
    {"warmup": 0.4},
    {"schedule": lambda done: 0.5 ** (3 * done)},
    {"clip": 0.05},
    {"monitor": "bag_auc"},
    {"monitor": "log_loss"},
    {"monitor": average_precision_score},
    {"augment": "noise"},
    {"augment": {"noise": 0.3, "mask": 0.4}},
    {"optimizer": "adamw", "schedule": "cosine", "warmup": 1, "clip": 0.1, "monitor": "bag_auc", "augment": "mask"},
]
OWN_FUNCTIONS = [
    {"optimizer": partial(torch.optim.SGD, momentum=0.9), "schedule": "cosine", "clip": 0.1},
    {"optimizer": torch.optim.RMSprop, "lr": 0.003},
    {"augment": lambda x: x.mul_(2).flip(1)},
    {"augment": lambda x: x[1:]},
]


def schedule_of(optimizer, settings):
    """Torch's own schedulers, where it has them."""
    schedulers = torch.optim.lr_scheduler
    warmup = settings.get("warmup", 0)
    n_warm = round(STEPS * (warmup * EPOCHS if warmup < 1 else warmup))
    n_after = STEPS * EPOCHS - n_warm
    shape = settings.get("schedule")
    if shape == "cosine":
        after = schedulers.CosineAnnealingLR(optimizer, n_after)
    elif shape == "linear":
        after = schedulers.LinearLR(optimizer, 1.0, 0.0, n_after)
    else:
        after = schedulers.LambdaLR(optimizer, lambda step: shape(step / n_after) if shape else 1)
    if not n_warm:
        return after
    rising = schedulers.LinearLR(optimizer, 1 / n_warm, 1.0, n_warm - 1)
    return schedulers.SequentialLR(optimizer, [rising, after], [n_warm])


def augmented(augment, epoch):
    if callable(augment):
        return milgpu.Bags.from_list([augment(x.clone()) for x in BAGS])
    strengths = {augment: 0.1} if isinstance(augment, str) else augment or {}
    return BAGS.with_features(changed(BAGS.x, strengths, torch.arange(BAGS.n_instances), 0, epoch))


def merit(monitor, logits, loss):
    y = Y[ASIDE]
    if callable(monitor):
        return monitor(y, logits), -loss
    values = {"loss": 0, "bag_auc": roc_auc_score(y, logits), "log_loss": -log_loss(y, 1 / (1 + np.exp(-logits)))}
    return round(values[monitor], 12), -loss


def plain_loop(options):
    """The weights of the best epoch, and each epoch's first learning rate and mean norm of the gradient."""
    settings = PLAIN | options
    with Stream(0).redirected():
        network = nn.ABMILNetwork(nn.MLPEncoder(3, (9, 6)), 6, attention_width=5).double()
    kind = settings.get("optimizer", "adam")
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}.get(kind, kind)
    optimizer = kind(network.parameters(), lr=settings["lr"], weight_decay=settings["weight_decay"])
    scheduler = schedule_of(optimizer, settings)
    y = torch.tensor(Y).double()
    loss_of = torch.nn.functional.binary_cross_entropy_with_logits
    rates, norms, merits, states = [], [], [], []
    for epoch in range(EPOCHS):
        bags = augmented(settings.get("augment"), epoch)
        rates.append(optimizer.param_groups[0]["lr"])
        for batch in np.split(np.random.default_rng([0, epoch]).permutation(24), range(BATCH, 24, BATCH)):
            optimizer.zero_grad()
            loss_of(network(bags[batch]), y[batch]).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(network.parameters(), settings.get("clip", math.inf)).item())
            optimizer.step()
            scheduler.step()
        logits = network(BAGS[ASIDE]).detach()
        merits.append(merit(settings.get("monitor", "loss"), logits.numpy(), loss_of(logits, y[ASIDE]).item()))
        states.append({name: weights.numpy().copy() for name, weights in network.state_dict().items()})
        if epoch - merits.index(max(merits)) >= settings["patience"]:
            break
    return states[merits.index(max(merits))], rates, np.reshape(norms, (-1, STEPS)).mean(1)


def job_of(options, **more):
    return Job(small("ABMIL").set_params(**PLAIN | options | more), EVERY, Y, validation=ASIDE)


def assert_is_the_plain_loops(model, options):
    weights, rates, norms = plain_loop(options)
    np.testing.assert_allclose(model.curves_["learning_rate"], rates, atol=1e-12)
    np.testing.assert_allclose(model.curves_["gradient_norm"], norms, atol=1e-8)
    for name in weights:
        np.testing.assert_allclose(model.weights_[name], weights[name], atol=1e-8, err_msg=name)


@pytest.mark.filterwarnings("ignore:.*same score")
class TestAgainstAPlainLoop:
    @pytest.mark.parametrize("options", OPTIONS + OWN_FUNCTIONS)
    @pytest.mark.parametrize("budget", [None, 12])
    def test_alone(self, options, budget):
        with without_stacks():
            (fit,) = fit_jobs(BAGS, [job_of(options, max_instances=budget)])
            assert_is_the_plain_loops(fit.model, options)

    def test_all_in_one_stack_and_the_users_functions_beside_it(self, monkeypatch):
        monkeypatch.setattr("milgpu.training.fit.HOST_STACK", 99)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
        with mock.patch.object(Stack, "__init__", autospec=True, side_effect=Stack.__init__) as made:
            models = [fit.model for fit in fit_jobs(BAGS, map(job_of, OPTIONS + OWN_FUNCTIONS))]
        assert len(made.call_args_list[0].args[1]) == len(OPTIONS)
        for model, options in zip(models, OPTIONS + OWN_FUNCTIONS, strict=True):
            assert_is_the_plain_loops(model, options)

    def test_all_under_graphs(self, graphed):  # noqa: F811
        models = [fit.model for fit in fit_jobs(BAGS, [job_of(own, device=graphed.device) for own in OPTIONS])]
        assert graphed.replays > graphed.captures > 0
        for model, options in zip(models, OPTIONS, strict=True):
            assert_is_the_plain_loops(model, options)

    @pytest.mark.parametrize("megabytes", ["0", "64"], ids=["streamed", "held"])
    def test_under_graphs_in_micro_batches(self, megabytes, graphed, monkeypatch):  # noqa: F811
        monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
        (fit,) = fit_jobs(BAGS, [job_of(OPTIONS[-1], device=graphed.device, max_instances=12)])
        assert_is_the_plain_loops(fit.model, OPTIONS[-1])
        assert graphed.replays > 0

    @pytest.mark.parametrize("options", OPTIONS + OWN_FUNCTIONS)
    def test_after_a_kill(self, options, tmp_path):
        begun = []

        def killed_once(trainer, batches=Trainer.batches):
            begun.append(len(trainer.history))
            if begun == [0, 1, 2]:
                raise KeyboardInterrupt
            return batches(trainer)

        with mock.patch.object(Trainer, "batches", killed_once):
            with pytest.raises(KeyboardInterrupt), checkpoints.keeping(tmp_path, every=0):
                list(fit_jobs(BAGS, [job_of(options)]))
            with checkpoints.keeping(tmp_path, every=0):
                (fit,) = fit_jobs(BAGS, [job_of(options)])
        assert begun[:4] == [0, 1, 2, 2]
        assert_is_the_plain_loops(fit.model, options)


def test_the_noise_is_normal_and_the_mask_takes_its_share():
    zeros = torch.zeros(2000, 100)
    noise, later = (changed(zeros, {"noise": 0.5}, torch.arange(2000), 0, epoch).numpy() for epoch in (0, 1))
    assert stats.kstest(noise.ravel() / 0.5, "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(np.hstack([noise, later]).T) - np.eye(200)).max() < 0.12
    both = changed(zeros, {"noise": 0.5, "mask": 0.3}, torch.arange(2000), 0, 0).numpy()
    assert (both == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert stats.kstest(both[both != 0] / 0.5, "norm").pvalue > 0.001


def test_a_function_gets_patches_as_an_encoder_does_and_draws_from_the_seed():
    shapes = set()

    def flip(x):
        shapes.add(tuple(x.shape))
        return x.flip(3) if torch.rand(()) < 0.5 else x

    patches = list(np.random.default_rng(0).normal(size=(8, 2, 5, 4, 3)))
    bags = milgpu.Bags.from_list(patches).with_covariates(np.arange(8.0))
    learner = small("ABMIL", encoder=torch.nn.Flatten(), validation=0)
    state = torch.get_rng_state()
    first, second, unflipped = (learner.with_params({"augment": own}).fit(bags, Y[:8]) for own in (flip, flip, None))
    assert shapes == {(2, 3, 5, 4)}
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_equal(first.history_, second.history_)
    assert first.history_[0, 0] != unflipped.history_[0, 0]
    np.testing.assert_equal(
        learner.with_params({"augment": lambda x: x}).fit(bags, Y[:8]).history_.round(9), unflipped.history_.round(9)
    )


@pytest.mark.parametrize(
    ("target", "metric", "more"),
    [
        ("classes", "auc", {}),
        ("multilabel", "brier", {}),
        ("regression", "rmse", {}),
        ("survival", "c_index", {}),
        ("survival", "c_index", {"survival_loss": "hazards"}),
    ],
)
@pytest.mark.filterwarnings("ignore:the model has seen")
def test_the_monitored_metric_of_any_target_is_that_of_the_model(target, metric, more):
    data = with_target(target, 36)
    model = small("DSMIL", monitor=f"bag_{metric}", **more).fit(data.bags, data.labels, validation=ASIDE)
    curve = model.curves_[f"validation/bag_{metric}"]
    best = curve.min() if metric in ("brier", "rmse") else curve.max()
    assert (
        curve[model.best_epoch_] == best == pytest.approx(milgpu.evaluate(model, data[ASIDE]).metrics[f"bag_{metric}"])
    )


def test_a_monitor_gets_validation_bags_unasked():
    assert np.isnan(small("Net", validation="auto").fit(BAGS, Y).history_[:, 1]).all()
    assert np.isfinite(small("Net", validation="auto", monitor="bag_auc").fit(BAGS, Y).history_).all()


@pytest.mark.parametrize("name", ["CLAM", "DSMIL"])
def test_the_parts_of_a_loss_add_up_in_every_loop(name, graphed):  # noqa: F811
    learner = small(name, class_weight={0: 1, 1: 3}, weight_decay=0.01)
    stacked, replayed = (learner.with_params({"device": own}).fit(BAGS, Y).curves_ for own in ("cpu", graphed.device))
    with without_stacks():
        curves = learner.fit(BAGS, Y).curves_
    shares = {"bag": 0.7, "clustering": 0.3} if name == "CLAM" else {"max_stream": 0.5, "attention_stream": 0.5}
    total = sum(share * curves[f"loss/{part}"] for part, share in shares.items())
    np.testing.assert_allclose(total, curves["loss/training"])
    for other in (stacked, replayed):
        assert other.keys() == curves.keys()
        np.testing.assert_allclose([other[key] for key in curves], list(curves.values()), atol=1e-9)


def test_a_network_logs_values_of_its_own():
    class Counting(nn.ABMILNetwork):
        def losses(self, bags, y):
            self.log("size", torch.tensor(bags.sizes))
            self.log("number", 2.5)
            self.log("matrix", torch.tensor([[1.0, 2.0]]))
            return super().losses(bags, y)

    class Mine(DeepLearner):
        def build_network(self, encoder, width, outputs):
            return Counting(encoder, width, outputs)

    curves = Mine(epochs=2, members=2, class_weight={0: 1, 1: 3}, threshold=None).fit(BAGS, Y).curves_
    for name, mean in {"size": BAGS.sizes.mean(), "number": 2.5, "matrix": 1.5}.items():
        np.testing.assert_allclose(curves[name], np.full((2, 2), mean), rtol=1e-6)


def test_a_step_callback_sees_the_clipped_gradient():
    class Norms(StepCallback):
        largest = 0.0

        def on_step_end(self, trainer):
            gradient = torch.cat([weights.grad.flatten() for weights in trainer.network.parameters()])
            self.largest = max(self.largest, gradient.norm().item())

    model = small("Net", clip=0.01, callbacks=[Norms()]).fit(BAGS, Y)
    assert model.callbacks_[0].largest == pytest.approx(0.01, rel=1e-3)


def test_a_model_opens_without_the_functions_that_trained_it(tmp_path):
    options = OWN_FUNCTIONS[0] | OWN_FUNCTIONS[2] | {"monitor": roc_auc_score, "schedule": math.cos}
    model = small("Net", **options).fit(BAGS, Y)
    milgpu.save(model, tmp_path / "model")
    np.testing.assert_equal(milgpu.load(tmp_path / "model").instance_scores(BAGS), model.instance_scores(BAGS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd"}, "'adam' or 'adamw', or a function"),
        ({"optimizer": lambda parameters: None}, r"optimizer\(parameters, lr=, weight_decay=\) failed"),
        ({"optimizer": lambda parameters, **_: None}, "must give a torch optimizer"),
        ({"schedule": lambda done: -1}, "a factor from 0"),
        ({"clip": 0}, "clip must be a positive number"),
        ({"monitor": "instance_auc"}, "for scoring alone"),
        ({"monitor": "val_auc"}, "one of bag_accuracy"),
        ({"monitor": "bag_auc", "validation": 0}, "validation is 0"),
        ({"augment": {"mask": 1.0}}, "augment must be"),
        ({"augment": lambda x: x.numpy()}, "it gave a ndarray"),
        ({"augment": lambda x: x[:0]}, r"it gave \(0, 3\)"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        small("Net", **options).fit(BAGS, Y)
