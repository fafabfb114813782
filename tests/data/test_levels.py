"""The levels of text features and covariates: which spellings are one, in training and in new data."""

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu.learners import MILR
from milgpu.runtime.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error:column .* unseen in training")
BAG = np.arange(120) // 2


def table(spellings):
    rng = np.random.default_rng(0)
    kinds = np.array(spellings)[rng.integers(len(spellings), size=60)][BAG]
    return pd.DataFrame({"bag": BAG, "label": BAG % 2, "x": rng.normal(size=120) + BAG % 2, "kind": kinds})


def fitted(frame, **options):
    data = milgpu.read(frame, **options)
    model = MILR(threshold=None).fit(data.bags, data.labels)
    return model, model.decision_function(data.bags)


@pytest.mark.parametrize("covariates", [None, "kind"])
@pytest.mark.parametrize(
    ("spellings", "categorical", "n_levels"),
    [
        (["AA", "Aa", "aa"], None, 3),
        (["Co", "CO", "Ni"], None, 3),
        (["Male", "male", "female", "female."], None, 2),
        (["Male", "male", "female"], "kind", 3),
    ],
)
def test_new_data_get_the_levels_of_training(spellings, categorical, n_levels, covariates):
    frame = table(spellings)
    options = {"covariates": covariates, "categorical": categorical}
    bags = milgpu.read(frame, **options).bags
    assert len((bags.covariates or bags).schema.levels["kind"]) == n_levels
    model, scores = fitted(frame, **options)
    for chosen in (spellings, spellings[1:], spellings[1:2]):
        rows = frame.kind.isin(chosen)
        new = milgpu.read(frame[rows], like=model)
        np.testing.assert_allclose(model.decision_function(new.bags), scores[rows[::2]], atol=1e-6)


def test_a_model_with_one_level_for_several_symbols_takes_them_all_for_it():
    frame = table(["AA", "Aa", "aa", "BB"])
    model, scores = fitted(frame.assign(kind=frame.kind.str.upper()), covariates="kind")
    for options in ({"like": model}, {"covariates": "kind"}):
        np.testing.assert_allclose(model.decision_function(milgpu.read(frame, **options).bags), scores)


def test_a_stored_model_that_does_not_say_how_it_joined_spellings_joins_none():
    frame = table(["Male", "male", "female"])
    model, _ = fitted(frame.assign(kind=frame.kind.str.lower()))
    schema = model.schema_.without_options("joined_spellings")
    with pytest.warns(DataWarning, match="the level 'Male', unseen in training"):
        model.predict(milgpu.read(frame, like=schema).bags)
