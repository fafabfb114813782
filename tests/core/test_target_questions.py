"""The target owns its questions: other code asks it what it needs to know, and never for its kind."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.class_weight import compute_sample_weight

import milgpu
from milgpu.core.targets import KINDS, NAMES, Binary, Classes, MultiClass, MultiLabel, Regression, target_kind

PACKAGE = Path(milgpu.__file__).parent
KIND = "|".join(kind.__name__ for kind in (*KINDS, Classes))
A_KIND = re.compile(rf"\b({KIND})\b")
A_NAME_OF_ONE = re.compile(rf"\b({KIND})\.name\b|\btarget_?\.name\b|'(classes_|coding_)'")
A_TARGET = re.compile(r"target_?\b")


def asking_for_a_kind(source):
    """The expressions of some source code that find out a target's kind."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Call | ast.Compare):
            continue
        text = ast.unparse(node)
        if isinstance(node, ast.Compare):
            has_a_name = any(repr(name) in text for name in NAMES)
            is_a_test = A_NAME_OF_ONE.search(text) or (has_a_name and A_TARGET.search(text))
        elif text.startswith(("isinstance(", "issubclass(")):
            is_a_test = A_KIND.search(text)
        else:
            is_a_test = re.fullmatch(r"type\([\w.]*target_?\)|(get|has)attr\([\w.]*target_?, '.*", text)
        if is_a_test:
            yield text


def test_only_the_targets_test_their_kind():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith("core/targets/") and (tests := list(asking_for_a_kind(path.read_text()))):
            found[name] = tests
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(self.target_, Binary | MultiLabel)",
        "type(model.target_)",
        "target.name == name",
        "schema.target in (None, Classes.name)",
        "options.target != 'survival'",
        "'classes_' in vars(self)",
        "getattr(self.target_, 'mean', 0.0)",
    ],
)
def test_the_rule_knows_each_way_to_ask(source):
    assert list(asking_for_a_kind(source))


def test_a_kind_answers_before_there_are_labels():
    questions = ("has_classes", "has_several_labels", "has_amounts", "has_times")
    for name, expected in zip(("classes", "multilabel", "regression", "survival"), questions, strict=True):
        assert [question for question in questions if getattr(target_kind(name), question)] == [expected]
    assert target_kind(None).has_classes
    with pytest.raises(milgpu.InputError, match="target"):
        target_kind("ranking")


def test_the_default_score_is_scikit_learns():
    scores = np.array([-1.0, 2.0, 3.0, -4.0])
    weights = np.arange(1.0, 5.0)
    labels = np.array(["a", "a", "b", "new"])
    expected = accuracy_score(labels, ["a", "b", "b", "a"], sample_weight=weights)
    assert Binary(np.array(["a", "b"])).default_score(labels, scores, weights) == pytest.approx(expected)
    assert Regression(1.0, 2.0).default_score(weights, scores) == pytest.approx(r2_score(weights, scores))


def test_balanced_weights_of_binary_problems_are_scikit_learns():
    codes = np.array([0, 0, 0, 1, 2, 2])
    flags = np.eye(3, dtype=int)[codes]
    counts = np.ones(6)
    by_class = MultiClass(np.arange(3)).binary_weights("balanced", flags, counts)
    np.testing.assert_allclose(by_class[:, 0], compute_sample_weight("balanced", codes))
    by_label = MultiLabel(np.arange(3)).binary_weights("balanced", flags, counts)
    np.testing.assert_allclose(by_label.T, [compute_sample_weight("balanced", column) for column in flags.T])


def test_classes_compete_for_a_vote_and_labels_do_not():
    scores = np.array([[1.0, 2.0, -1.0], [-3.0, -2.0, -1.0]])
    assert MultiClass(np.arange(3)).votes(scores).tolist() == [[False, True, False], [False, False, True]]
    assert MultiLabel(np.arange(3)).votes(scores).tolist() == [[True, True, False], [False, False, False]]
