import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import autorisk
from autorisk.api.finetune import finetune
from autorisk.downstream.cross_logits import load_cross_logits
from autorisk.downstream.labeled_dataset import LabeledDataset, open_labeled_dataset
from autorisk.errors import InputError
from autorisk.estimators.linear import LinearEstimator
from autorisk.evaluation import few_shot
from autorisk.scoring.feature_matrices import FeatureMatrixCache
from autorisk.training.finetune import FinetuneConfig
from autorisk.training.finetune_dataset import FinetuneDataset
from tests.fixtures.builders import stack_vectors
from tests.training.builders import (
    UNSAFE_TARGET_NAME,
    UNTRAINED_OVERRIDES,
    USER_COUNT,
    edit_csv,
    flip_labels,
    make_order_config,
)

pytestmark = pytest.mark.integration

STEP_COUNT = 32


def train_run(directory, has_split=True):
    return autorisk.train(make_order_config(directory, has_split), directory / "run", UNTRAINED_OVERRIDES)


def copy_run(run, directory):
    """Copy a run together with its tables, so that a test may modify them."""
    shutil.copytree(run.path.parent, directory, dirs_exist_ok=True)
    config_path = directory / "run" / "config.json"
    config_path.write_text(config_path.read_text().replace(str(run.path.parent), str(directory)))
    return autorisk.load(directory / "run")


def load_labels_and_logits(run):
    with open_labeled_dataset(run) as labeled:
        return labeled, load_cross_logits(labeled, "late")


def load_logits(run):
    return load_labels_and_logits(run)[1]


def compute_auc(y, logits):
    return roc_auc_score(y, logits[:, 1] - logits[:, 0])


@pytest.fixture(scope="module", autouse=True)
def use_high_learning_rate():
    """The encoders of these tests are untrained and get few steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FinetuneConfig, "get_learning_rate", lambda self, row_count: 3e-2)
        yield


@pytest.fixture(scope="module")
def finetuned_run(tmp_path_factory):
    run = train_run(tmp_path_factory.mktemp("ordered"))
    pretrained_files = {path: path.read_bytes() for path in run.model_directory.rglob("*.*")}
    summary = finetune(run, max_steps=STEP_COUNT)
    assert summary["targets"] == ["late", UNSAFE_TARGET_NAME]
    assert [model["steps"] for model in summary["models"]] == [STEP_COUNT] * 5
    assert all(path.read_bytes() == content for path, content in pretrained_files.items())
    return run


def test_finetune_outperforms_linear_probe_on_event_order(finetuned_run):
    with open_labeled_dataset(finetuned_run) as labeled:
        embeddings = labeled.embeddings
        logits = load_cross_logits(labeled, "late")
    y = labeled.labels["late"].class_indices
    training_mask = labeled.labels["late"].training_mask
    test_mask = labeled.held_out_mask
    folds = labeled.make_folds()
    probe = LinearEstimator.fit(embeddings[training_mask], y[training_mask], labeled.user_indices[training_mask], 2, 0)
    probe_auc = compute_auc(y[test_mask], probe.predict_logits(embeddings[test_mask]))

    assert compute_auc(y[test_mask], logits[0,][test_mask]) > probe_auc + 0.05
    assert compute_auc(y[training_mask], folds.compute_out_of_fold_logits(logits)[training_mask]) > 0.8
    assert np.isnan(logits[0,][folds.assignments > 0]).all()


def test_moved_model_directory_reproduces_held_out_logits(finetuned_run, tmp_path):
    moved = autorisk.load(shutil.copytree(finetuned_run.model_directory, tmp_path / "model"))
    assert {path.suffix for path in moved.path.rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert moved.fingerprint == finetuned_run.fingerprint
    assert moved.load_finetuned("other") is None
    with open_labeled_dataset(finetuned_run) as labeled:
        for target, classes in {"late": ["0", "1"], UNSAFE_TARGET_NAME: ["l", "m", "s"]}.items():
            finetuned = moved.load_finetuned(target)
            assert finetuned.classes == classes
            assert finetuned.fingerprint != finetuned_run.fingerprint
            logits = FeatureMatrixCache(moved, labeled.dataset, {}).compute_finetuned_logits(finetuned)
            expected = load_cross_logits(labeled, target)[2,]
            np.testing.assert_allclose(logits[labeled.held_out_mask], expected[labeled.held_out_mask], atol=1e-3)


def test_finetune_ignores_held_out_labels(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    labeled, expected = load_labels_and_logits(run)
    flip_labels(run, labeled.held_out_mask)
    np.testing.assert_equal(load_logits(run), expected)
    finetune(run, max_steps=STEP_COUNT)
    np.testing.assert_equal(load_logits(run), expected)
    assert run.load_finetuned("late").fingerprint == finetuned_run.load_finetuned("late").fingerprint


@pytest.mark.parametrize("has_split", [True, False])
def test_fold_logits_ignore_own_fold_labels(finetuned_run, tmp_path, monkeypatch, has_split):
    if has_split:
        run = copy_run(finetuned_run, tmp_path)
    else:
        run = train_run(tmp_path, has_split=False)
        finetune(run, max_steps=STEP_COUNT)
    labeled, original_logits = load_labels_and_logits(run)
    folds = labeled.make_folds()
    # Folds are stratified by label, so flipping labels would otherwise reassign them.
    monkeypatch.setattr(LabeledDataset, "make_folds", lambda self, repeat=0: folds)
    flip_labels(run, folds.assignments == 1)
    finetune(run, max_steps=STEP_COUNT)

    logits = load_logits(run)
    assert len(logits) == (5 if has_split else 10)
    for excluded_folds in original_logits:
        mask = folds.get_mask(excluded_folds)
        is_unchanged = np.array_equal(original_logits[excluded_folds][mask], logits[excluded_folds][mask])
        assert is_unchanged == (1 in excluded_folds)


def test_finetune_on_shuffled_labels_gives_chance_auc(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    edit_csv(
        tmp_path / "samples.csv", lambda table: table.assign(late=np.random.default_rng(1).permutation(table.late))
    )
    finetune(run, "late", max_steps=STEP_COUNT)
    labeled, logits = load_labels_and_logits(run)
    out_of_fold_logits = labeled.make_folds().compute_out_of_fold_logits(logits)
    all_logits = np.where(labeled.held_out_mask[:, None], logits[0,], out_of_fold_logits)
    assert compute_auc(labeled.labels["late"].class_indices, all_logits) == pytest.approx(0.5, abs=0.07)
    expected_fingerprint = finetuned_run.load_finetuned(UNSAFE_TARGET_NAME).fingerprint
    assert run.load_finetuned(UNSAFE_TARGET_NAME).fingerprint == expected_fingerprint


@pytest.mark.parametrize("limit", [{"max_steps": 0}, {"max_minutes": 1e-6}])
def test_finetune_without_steps_equals_linear_probe(finetuned_run, tmp_path, caplog, limit):
    run = copy_run(finetuned_run, tmp_path)
    assert finetune(run, "late", **limit)["steps"] == 0
    assert ("Time ran out" in caplog.text) == ("max_minutes" in limit)
    embeddings = stack_vectors(run.embed())
    np.testing.assert_allclose(stack_vectors(run.embed(target="late")), embeddings, atol=1e-5)

    labeled, logits = load_labels_and_logits(run)
    labels = labeled.labels["late"]
    in_fold = labeled.make_folds().assignments == 0
    mask = labels.training_mask & ~in_fold
    probe = LinearEstimator.fit(embeddings[mask], labels.class_indices[mask], labeled.groups[mask], 2, 0)
    np.testing.assert_allclose(logits[0,][in_fold], probe.predict_logits(embeddings[in_fold]), atol=1e-3)


@pytest.mark.parametrize(
    ("filename", "transform", "dependency"),
    [
        ("samples.csv", lambda table: table[::-1], "samples"),
        ("samples.csv", lambda table: table.assign(test=table.test | (table.index == 1)), "samples"),
        ("samples.csv", lambda table: table.assign(late=table.late ^ (table.index == 1)), "training labels"),
        ("events.csv", lambda table: table.assign(kind=table.kind[::-1].to_numpy()), "events"),
    ],
)
def test_load_cross_logits_rejects_stale_logits(finetuned_run, tmp_path, filename, transform, dependency):
    run = copy_run(finetuned_run, tmp_path)
    edit_csv(tmp_path / filename, transform)
    with pytest.raises(InputError, match=f"the {dependency} changed.*finetune"):
        load_logits(run)


def test_load_cross_logits_ignores_unused_source_column(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    edit_csv(tmp_path / "events.csv", lambda table: table.assign(unused=1))
    np.testing.assert_equal(load_logits(run), load_logits(finetuned_run))


def test_load_cross_logits_rejects_missing_file(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    shutil.rmtree(run.path / "cross_logits")
    with pytest.raises(InputError, match="missing or damaged"):
        load_logits(run)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"targets": "lat"}, "did you mean 'late'"), ({"max_minutes": 0}, "above 0")]
)
def test_finetune_rejects_invalid_arguments(finetuned_run, arguments, message):
    with pytest.raises(InputError, match=message):
        finetune(finetuned_run, **arguments)


def test_finetune_rejects_locked_run(finetuned_run):
    with finetuned_run.run_directory.lock(), pytest.raises(InputError, match="another command"):
        finetune(finetuned_run)


def test_load_finetuned_rejects_other_pretrained_model(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    run.fingerprint = "another"
    with pytest.raises(InputError, match=f"'late'.*{finetuned_run.fingerprint}.*another"):
        run.load_finetuned("late")


def test_load_finetuned_rejects_modified_metadata(finetuned_run, tmp_path):
    run = copy_run(finetuned_run, tmp_path)
    for path in run.model_directory.glob("finetuned/*/finetuned.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "classes": ["1", "0"]}))
    with pytest.raises(InputError, match=r"not a valid fine-tuned model.*fingerprint"):
        run.load_finetuned("late")


@pytest.mark.parametrize("has_split", [True, False])
def test_few_shot_methods_share_labels_and_exclude_test_users(finetuned_run, tmp_path, monkeypatch, has_split):
    run = finetuned_run if has_split else train_run(tmp_path, has_split=False)
    training_user_sets = []
    test_users = set()
    split_pool_and_test = few_shot._split_pool_and_test

    def record_training_users(model, store, user_indices, *arguments):
        training_user_sets.append(set(user_indices))
        return FinetuneDataset(model, store, user_indices, *arguments)

    def record_test_users(labeled, labels):
        pool_indices, test_indices = split_pool_and_test(labeled, labels)
        test_users.update(labeled.dataset.user_indices[test_indices])
        return pool_indices, test_indices

    monkeypatch.setattr(few_shot, "FinetuneDataset", record_training_users)
    monkeypatch.setattr(few_shot, "_split_pool_and_test", record_test_users)
    with open_labeled_dataset(run) as labeled:
        labels = labeled.labels["late"]
        points = few_shot.compute_few_shot_curves(labeled, labels, sizes=(10, 1000), seed_count=2, max_steps=STEP_COUNT)

    pool_size = USER_COUNT - len(test_users)
    aucs = {(point.method, point.label_count): point.aucs for point in points}
    assert list(aucs) == [(method, size) for method in ("scratch", "frozen", "finetuned") for size in (10, pool_size)]
    assert [len(users) for users in training_user_sets] == [10] * 4 + [pool_size] * 4
    assert training_user_sets[0::2] == training_user_sets[1::2]
    assert training_user_sets[0] != training_user_sets[2]
    assert test_users.isdisjoint(set().union(*training_user_sets))
    assert min(aucs["scratch", pool_size] + aucs["finetuned", pool_size]) > max(aucs["frozen", pool_size])
