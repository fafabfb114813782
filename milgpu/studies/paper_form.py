"""A learner as the papers ran it."""

from milgpu.learners import BagClassifier
from milgpu.preprocessing.scaling import AUTO_KINDS


def paper_form(learner: BagClassifier) -> BagClassifier:
    """A learner without the two defaults that no paper has: fitted cuts, and scaling that adapts to each feature."""
    learner = learner.without_cuts()
    scales = {key: value for key, value in learner.get_params().items() if key.split("__")[-1] == "scale"}
    plain = {key: AUTO_KINDS[value] for key, value in scales.items() if isinstance(value, str) and value in AUTO_KINDS}
    return learner.with_params(plain) if plain else learner
