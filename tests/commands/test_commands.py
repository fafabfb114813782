import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.core.metrics import aligned_scores
from tests.fixtures import add_v2
from tests.helpers import auc_within_folds, each

ROOT = Path(__file__).parents[2]
FILE = ("dataset=file", "dataset.path=bags.csv", "cv.folds=2")
DEEP = ["abmil", "clam", "conjunctive", "dsmil", "net", "sil_net", "sm_mil", "transmil"]

NEW_LEARNER = """
from milgpu.learners.base import Learner, parameter, with_parameters

@with_parameters
class Column(Learner):
    column: int = parameter(default=2, search=[2, 0], help="The feature that is the score.")
    def _fit(self, bags, y):
        pass
    def _score_instances(self, bags):
        return bags.x[:, self.column]
"""


def choices(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def rows(path):
    return pd.read_csv(path, dtype={"bag_id": str})


def test_a_run_folder(command, table, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = command("train", *FILE, "learner=mi_svm_bag", "cv.repeats=2", "device=cpu")
    found, bags, instances = metrics(run), rows(run / "bags.csv"), rows(run / "instances.csv")
    assert list(bags) == ["bag_id", "fold", "label", "score", "prediction"]
    assert list(instances) == ["bag_id", "instance", "fold", "label", "score", "prediction"]
    assert {"001", "'=1+1", "a.b", "-1"} < set(bags.bag_id)
    assert found["bag_accuracy"] == pytest.approx((bags.label == bags.prediction).mean())
    by_repeat = [
        auc_within_folds(part.label == "active", part.score, part.fold)
        for _, part in instances.groupby(instances.fold // 2)
    ]
    assert found["instance_auc"] == pytest.approx(np.mean(by_repeat))
    assert found["bag_auc_mean"] == pytest.approx(pd.read_csv(run / "folds.csv").bag_auc.mean())
    traced = table.assign(instance=table.groupby("bag").cumcount()).merge(
        instances.assign(bag=instances.bag_id.str.removeprefix("'")), on=["bag", "instance"]
    )
    assert len(traced) == 2 * len(table)
    assert ((traced.label == "active") == traced.instance_label).all()
    events = EventAccumulator(str(run), {"scalars": 0}).Reload()
    assert events.Scalars("evaluation/bag_auc")[0].value == pytest.approx(found["bag_auc"])
    assert [event.step for event in events.Scalars("folds/instance_auc")] == [0, 1, 2, 3]
    assert len(events.Scalars("objective/fold_0")) > 1
    area = np.mean([event.value for event in events.Scalars("roc/bag_tpr_by_fpr_per_mille")])
    is_active = (bags.label == "active").to_numpy()
    by_repeat = [np.reshape(column, (2, -1)) for column in (is_active, bags.score.to_numpy(), bags.fold.to_numpy() % 2)]
    aligned = np.concatenate(list(map(aligned_scores, *by_repeat)))
    assert area == pytest.approx(roc_auc_score(is_active, aligned), abs=0.002)
    assert set(events.Tags()["tensors"]) == {"pr/bag", "pr/instance"}
    assert b"mi_svm_bag" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert "_hparams_/experiment" not in events.PluginTagToContent("hparams")  # it would hide other runs' columns
    output = capsys.readouterr().out
    assert "device: cpu" in output
    assert f"{found['instance_auc']:.3f}" in output


def test_predict_with_and_without_labels(command, table, tmp_path):
    table.to_csv(tmp_path / "test.csv.gz", index=False)
    test = ("dataset.test_path=test.csv.gz", "dataset.allow_overlap=true")
    run = command("train", *FILE, *test, "threshold=bags", "search=grid", "search.points=2")
    model = f"model={run / 'model.safetensors'}"
    labelled = command("predict", model, "dataset.path=bags.csv", folder="labelled")
    assert metrics(labelled) == metrics(run)
    table[["r", "bag", "q", "p"]].to_parquet(tmp_path / "new.parquet")
    bare = command("predict", model, "dataset.path=new.parquet", folder="bare")
    pd.testing.assert_frame_equal(rows(bare / "bags.csv"), rows(run / "bags.csv")[["bag_id", "score", "prediction"]])
    assert not (bare / "metrics.json").exists()
    for frame, message in ((table.drop(columns="q"), "lack the column 'q'"), (table.assign(s=0.5), "column 's'")):
        frame.to_csv(tmp_path / "other.csv", index=False)
        with pytest.raises(SystemExit, match=message):
            command("predict", model, "dataset.path=other.csv")


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (sorted(set(choices("learner")) - {*DEEP, "auto"}), ()),
        (DEEP, ("learner.epochs=8", "learner.hidden=[32]")),
        (["auto"], ("learner.effort=quick", "learner.cv=2")),
    ],
)
@pytest.mark.slow
def test_a_sweep_over_every_learner_with_its_space(command, table, names, settings):
    search = ("search=random", "search.candidates=2", "search.folds=2", "metric=instance_auc")
    table.assign(place=table.index).to_csv("bags.csv", index=False)
    words = (*FILE, "dataset.coords=place", f"learner={','.join(names)}", "resamples=30")
    sweep = command("train", "-m", *words, *search, *settings)
    for job, name in enumerate(names):
        facts = json.loads((sweep / str(job) / "run.json").read_text())
        assert (facts["choices"]["learner"], len(facts["best_params"])) == (name, 2)
        if name not in DEEP and name.startswith(("sil", "mi_s", "mica", "ki_svm", "milr")):
            assert metrics(sweep / str(job))["instance_auc_mean"] > 0.7  # the rest need more than 6 bags to search on
        assert (sweep / str(job) / "model.safetensors").exists()


def test_a_failed_job_does_not_stop_a_sweep(command, table, tmp_path):
    with pytest.raises(SystemExit, match="C must be a positive number"):
        command("train", "-m", *FILE, "learner.C=0,1")
    assert metrics(tmp_path / "run/1")["bag_auc"] > 0.8


@pytest.mark.slow
def test_configs_agree_with_the_library(command):
    import inspect

    from hydra import compose, initialize_config_dir

    from milgpu.cli.command import CONF, plain
    from milgpu.cli.learners import make_learner
    from milgpu.core.targets import METRICS
    from milgpu.data.public.catalogue import CATALOGUE
    from milgpu.evaluation.results import LEVELS

    of_scores = [f"{level}_{name}" for level in LEVELS for name in METRICS if not METRICS[name].of_probabilities]
    assert choices("metric") == sorted([*of_scores, "bag_log_loss", "bag_brier"])
    assert choices("dataset") == sorted([*CATALOGUE, "file", "slides"])
    with initialize_config_dir(str(CONF), version_base="1.3"):
        for name in set(choices("learner")) - {"sil_wrapper", "mi_ensemble"}:
            learner = make_learner(plain(compose("train", [f"learner={name}"])), "auto")
            given = learner.get_params() | (
                {"hidden": tuple(learner.hidden), "callbacks": tuple(learner.callbacks)} if name in DEEP else {}
            )
            given |= (
                {"aggregator": "logsumexp"}
                if isinstance(given.get("aggregator"), milgpu.nn.LogSumExpAggregator)
                else {}
            )
            assert given == type(learner)().get_params()
        for name, function in CATALOGUE.items():
            defaults = {key: value.default for key, value in inspect.signature(function).parameters.items()}
            expected = {"_target_": "milgpu.fetch", "name": name} | defaults
            assert plain(compose("train", [f"dataset={name}"]).dataset) == expected


def test_the_learners_files_are_up_to_date(command):
    from milgpu.cli import configs

    stale = [path.name for path in configs.packaged_files() if path.read_text() != configs.completed(path)]
    assert stale == [], "run python -m milgpu.cli.configs"


@pytest.mark.parametrize("name", each(choices("learner"), quick=["sil", "milr", "abmil", "mi_ensemble", "auto"]))
def test_a_search_without_candidates_is_search_random(name, command):
    from hydra import compose, initialize_config_dir

    from milgpu.cli.command import CONF, plain
    from milgpu.cli.learners import make_learner

    with initialize_config_dir(str(CONF), version_base="1.3"):
        configured = make_learner(plain(compose("train", [f"learner={name}", "search=random"])), "auto")
    inner = [milgpu.learners.MITI()] if name == "mi_ensemble" else []
    default = milgpu.BagSearchCV(type(configured.estimator)(*inner))
    assert (default._listed_candidates(), default.cv) == (configured.candidates, configured.cv)
    assert (
        default.estimator.with_params(configured.candidates[0]).get_params().items() >= configured.candidates[0].items()
    )


def test_a_new_learner_needs_one_class_and_one_line_of_yaml(command, table, tmp_path, monkeypatch):
    from milgpu.cli import configs

    (tmp_path / "column_learner.py").write_text(NEW_LEARNER)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "conf/learner").mkdir(parents=True)
    file = tmp_path / "conf/learner/column.yaml"
    file.write_text("_target_: column_learner.Column")
    job = ("train", "--config-dir", "conf", "learner=column", *FILE, "search=grid", "search.folds=2")
    assert json.loads((command(*job) / "run.json").read_text())["best_params"] == [{"column": 0}] * 2
    monkeypatch.setattr(sys, "argv", ["configs", str(file)])
    configs.main()
    completed = command(*job, "learner.scale=minmax", "learner.space.column=[1]")
    assert json.loads((completed / "run.json").read_text())["best_params"] == [{"column": 1}] * 2


def test_main_returns_the_metric(command, table, monkeypatch, tmp_path):
    from hydra.core.utils import JobReturn

    returned, getter = [], JobReturn.return_value.fget
    spy = JobReturn.return_value.getter(lambda job: returned.append(getter(job)) or returned[-1])
    monkeypatch.setattr(JobReturn, "return_value", spy)
    run = command("train", *FILE, "metric=instance_f1")
    assert returned[0] == metrics(run)["instance_f1"]
    assert isinstance(milgpu.load(run / "model.safetensors"), milgpu.learners.SIL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["learner=svm"], "no learner 'svm'; choose from .*sil"),
        (["learner.c=1"], r"no learner key 'c' \(did you mean C\?\); choose from C, kernel"),
        (["lerner=sil"], "no key 'lerner'.*choose from .*dataset"),
        (["learner=net", "learner/aggregator=min"], "choose from logsumexp, max"),
        (["learner/aggregator=max"], "no choice here"),
        (["+learner.c=1"], "no parameter 'c'"),
        (["dataset=file"], "dataset.path is required"),
        (["dataset=file", "dataset.path=none.csv"], "there is no file none.csv"),
        ([*FILE, "cv.folds=13"], "13 folds are more than the 12 bags"),
        ([*FILE, "dataset.ignore=instance_label", "metric=instance_auc"], "needs instance labels"),
        ([*FILE, "dataset.ignore=[bag_label,instance_label]"], "no labels"),
        (["device=cuda:99"], "device=cuda:99"),
    ],
)
def test_a_mistake_is_one_line(command, table, arguments, message, capsys):
    with pytest.raises(SystemExit, match=f"^error: .*{message}[^\n]*$"):
        command("train", *arguments)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_the_library_needs_no_optional_package():
    blocked = ["hydra", "omegaconf", "numba", "triton", "pandas", "h5py", "pooch", "tqdm", "tensorboard", "pyarrow"]
    blocked += ["matplotlib"]
    script = f"""
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in {blocked} and sys._getframe(1).f_back.f_code.co_name != "find_spec":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
import milgpu
assert "torch" not in sys.modules
print(milgpu.cross_validate(milgpu.learners.SILLogistic(), milgpu.fetch("digits"), 2).metrics["instance_auc"])
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) > 0.8


def test_run_folders_keep_the_layout_of_version_1(command):
    old = ROOT / "tests/fixtures/v1"
    source = ("dataset=file", f"dataset.path={old / 'bags.csv'}", "dataset.label=effect", "dataset.positive=binds")
    new = command("train", *source, "dataset.impute=median", "cv.folds=2", "threshold=none", "learner.scale=standard")
    for name in ("bags.csv", "instances.csv", "folds.csv"):
        pd.testing.assert_frame_equal(rows(new / name), rows(old / "run" / name), atol=0.01)
    for name in ("metrics.json", "run.json"):
        assert json.loads((old / "run" / name).read_text()).keys() <= json.loads((new / name).read_text()).keys()


@pytest.mark.parametrize("name", each(["train", "predict", "compare", "study"], quick=["train"]))
def test_help_fits_a_screen_and_neither_it_nor_a_mistyped_key_loads_torch(name, tmp_path):
    pytest.importorskip("hydra")
    started = [sys.executable, "-X", "importtime", "-m", f"milgpu.{name}"]
    shown, refused = (
        subprocess.run([*started, word], cwd=ROOT, capture_output=True, text=True) for word in ("--help", "sed=1")
    )
    lines = shown.stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert f"python -m milgpu.{name}" in shown.stdout
    assert "did you mean seed" in refused.stderr
    assert not re.search(r"\| +(torch|sklearn|numpy)$", shown.stderr + refused.stderr, re.MULTILINE)
    if name == "train":
        assert {*choices("learner"), *choices("dataset")} <= set(re.findall(r"\w+", shown.stdout))


def test_the_default_learner_is_auto_and_takes_a_raw_table(command, tmp_path):
    add_v2.raw_table().to_csv("raw.csv", index=False)
    words = ["dataset=file", "dataset.path=raw.csv"]
    run = command("train", *words, "cv.folds=2", "learner.effort=quick", default_learner=True)
    assert isinstance(milgpu.load(run / "model.safetensors"), milgpu.learners.Auto)
    assert json.loads((run / "metrics.json").read_text())["bag_auc"] > 0.95
    scored = command("predict", "model=run/model.safetensors", *words, folder="scored")
    assert len(pd.read_csv(scored / "bags.csv")) == 120
    with pytest.raises(SystemExit, match="the default learner is auto; name another as in learner=sil"):
        command("train", "learner.C=10", default_learner=True)
