import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression

import milgpu
from milgpu.evaluation import importance
from milgpu.learners import MILR, SILLogistic, SummaryForest
from milgpu.runtime.errors import InputError
from tests.helpers import planted, with_target


def test_with_bags_of_one_it_is_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    y = (x @ [2, 1, 0] + rng.normal(size=400) > 0).astype(int)
    data = milgpu.Dataset(list(x[:, None]), y)
    model = SILLogistic(scale=None).fit(data.bags[:200], y[:200])
    ours = milgpu.feature_importance(model, data[200:], shuffles=40)
    peer = LogisticRegression().fit(x[:200], y[:200])
    theirs = permutation_importance(peer, x[200:], y[200:], scoring="roc_auc", n_repeats=40, random_state=0)
    assert ours.feature.tolist() == ["feature 0", "feature 1", "feature 2"]
    np.testing.assert_allclose(
        ours[["importance", "sd"]].T, [theirs.importances_mean, theirs.importances_std], atol=0.02
    )


def test_memorised_noise_is_unimportant_on_held_out_folds_and_the_data_stay_as_they_are(monkeypatch):
    data = planted(80, features=6)
    before = data.bags.x.clone()
    result = milgpu.cross_validate(SummaryForest(trees=20), data, 3, keep_models=True)
    table = milgpu.feature_importance(result, metric="bag_accuracy")
    assert set(table.feature[:2]) == {"feature 0", "feature 1"}
    assert table.importance[2:].abs().max() < 0.03 < table.importance[1]
    assert (data.bags.x == before).all()
    monkeypatch.setattr(importance, "BATCH_VALUES", 1)
    pd.testing.assert_frame_equal(milgpu.feature_importance(result, metric="bag_accuracy"), table)


def test_text_columns_and_covariates_have_one_row_each():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"bag": np.arange(120).repeat(2), "noise": rng.normal(size=240)})
    frame["kind"] = rng.choice(["a", "b", "c"], 240)
    frame["age"] = rng.normal(size=120).repeat(2)
    frame["y"] = (frame.kind == "a").groupby(frame.bag).transform("mean") + frame.age
    data = milgpu.read(frame, bag="bag", label="y", target="regression", covariates=["age"])
    result = milgpu.cross_validate(MILR(link="mean"), data, 2, keep_models=True)
    table = milgpu.feature_importance(result, metric="bag_rmse")
    assert table.feature.tolist() == ["age", "kind", "noise"]
    assert table.importance[1] > 0.1


@pytest.mark.parametrize("target", ["regression", "survival"])
def test_the_targets_own_metric_is_the_default(target):
    table = milgpu.feature_importance(milgpu.cross_validate(MILR(), with_target(target), 2, keep_models=True))
    assert table.feature[0] == "feature 0"
    assert table.attrs["metric"] == {"regression": "bag_r2", "survival": "bag_c_index"}[target]


def test_what_it_lacks_is_named():
    data = planted()
    model = MILR().fit(data.bags, data.labels)
    for arguments, message in [
        ((model,), "needs held-out bags with labels"),
        ((milgpu.cross_validate(MILR(), data, 2),), "keep_models=True"),
        ((model, data, "instance_auc"), "instance labels serve for scoring alone"),
        ((model, data[::2]), "bag_auc is undefined"),
    ]:
        with pytest.raises(InputError, match=message):
            milgpu.feature_importance(*arguments)
