"""Cross-fit the base estimators, and fit each method's stack on their out-of-fold logits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from autorisk.data.labels import Labels
from autorisk.downstream.cache import EstimatorCacheEntry
from autorisk.downstream.labeled_dataset import LabeledDataset
from autorisk.downstream.training_features import TrainingFeatures
from autorisk.estimators.base import Estimator, Matrix
from autorisk.estimators.cross_validation import NO_FOLD, CrossFitLogits, Folds, filter_by_test_fold
from autorisk.estimators.ensembles import BASE_ESTIMATORS, BEST, FINETUNED, EnsembleSpec
from autorisk.estimators.lightgbm import TreeEnsemble, load_lightgbm
from autorisk.estimators.row_views import RowView, count_cells, iter_row_slices
from autorisk.estimators.stacking import Stack, select_best_method
from autorisk.utils.concurrency import get_compute_thread_count
from autorisk.utils.progress import log_progress

_MAX_CONCURRENT_CELLS = 8_000_000  # An estimator with a larger matrix is not fitted together with other estimators.


@dataclass
class CrossFitResult:
    """For each base estimator, one model and its logits for each set of excluded folds."""

    estimators: dict[str, list[Estimator]]
    logits: dict[str, CrossFitLogits]


def cross_fit(
    labeled: LabeledDataset,
    features: TrainingFeatures,
    labels: Labels,
    folds: Folds,
    base_estimators: Iterable[str],
    nested: bool,
) -> CrossFitResult:
    """Fit each base estimator once for each set of excluded folds, in parallel.

    Args:
        labeled: The samples.
        features: Their feature matrices.
        labels: The target. All base estimators are fitted on the same labels.
        folds: The fold of each sample.
        base_estimators: The names of the estimators. `FINETUNED` is skipped; see `cross_finetune`.
        nested: Exclude each pair of folds, instead of each single fold. Models without `nested` are those of a scorer,
            and are cached in the run, so that `score` does not refit what `evaluate` has fitted.
    """
    features.constraints.validate_target(labels)
    load_lightgbm()  # Before the threads start, so that their OpenMP limit applies to it.
    matrix_names = {name: BASE_ESTIMATORS[name].matrix_name for name in base_estimators if name != FINETUNED}
    matrices = {name: features.get_view(matrix_name) for name, matrix_name in matrix_names.items()}
    columns = {name: features.constraints.columns.get(matrix_name) for name, matrix_name in matrix_names.items()}
    exclusions = folds.list_exclusions(nested)
    seed = labeled.config.train.seed
    usable_mask = labels.training_mask & ~labeled.reserved_mask
    y = labels.y
    sample_weight = _normalize_weights_by_class(labeled.sample_weight, labels, usable_mask)

    settings = np.array([labels.output_count, seed])
    dependencies = [usable_mask, y[usable_mask], folds.assignments, labeled.groups, sample_weight, settings]
    cache_entries = {
        name: EstimatorCacheEntry.from_inputs(
            labeled.artifacts, labels.name, name, x, [*dependencies, *(columns[name] or ())]
        )
        for name, x in matrices.items()
        if not nested
    }
    cached = {name: entry.load() for name, entry in cache_entries.items()}

    def fit_and_predict(name: str, model_index: int) -> tuple[Estimator, np.ndarray]:
        x = matrices[name]
        excluded_mask = folds.get_mask(exclusions[model_index])
        cached_estimators = cached.get(name)
        if cached_estimators:
            estimator = cached_estimators[model_index]
        else:
            mask = usable_mask & ~excluded_mask
            estimator = BASE_ESTIMATORS[name].estimator_class.fit(
                RowView(x, np.flatnonzero(mask)),
                y[mask],
                labeled.groups[mask],
                labels.output_count,
                seed + model_index,
                sample_weight[mask],
                columns[name],
            )
        logits = np.full((len(labeled), labels.output_count), np.nan, np.float32)
        unseen = RowView(x, np.flatnonzero(excluded_mask | labeled.held_out_mask))
        for rows in iter_row_slices(unseen):
            logits[unseen.row_indices[rows]] = estimator.predict_logits(unseen[rows])
        return estimator, logits

    result = CrossFitResult({name: [] for name in matrices}, {name: {} for name in matrices})
    with threadpool_limits(1, "blas"):
        jobs = _run_jobs(fit_and_predict, matrices, len(exclusions))
        job_count = len(matrices) * len(exclusions)
        for name, model_index, (estimator, logits) in log_progress(
            jobs, f"Fitting {labels.name}", "models", job_count, lambda _: 1
        ):
            result.estimators[name].append(estimator)
            result.logits[name][exclusions[model_index]] = logits
    for name, entry in cache_entries.items():
        if not cached[name]:
            entry.save(result.estimators[name])
    return result


def _run_jobs[Result](
    job: Callable[[str, int], Result], matrices: Mapping[str, Matrix], model_count: int
) -> Iterator[tuple[str, int, Result]]:
    """Call `job(name, model_index)` for each estimator in `matrices`, in threads, and yield each one's models in order.

    Each job uses one thread, so its result does not depend on the number of threads. Estimators with large matrices run
    one after another. Of those, only trees fit their models in parallel, since they need just one byte a value.
    """
    thread_count = get_compute_thread_count()
    large_names = [name for name, x in matrices.items() if count_cells(x) > _MAX_CONCURRENT_CELLS]
    stages = [([name for name in matrices if name not in large_names], thread_count)]
    for name in large_names:
        stages.append(([name], thread_count if issubclass(BASE_ESTIMATORS[name].estimator_class, TreeEnsemble) else 1))
    for names, worker_count in stages:
        pool = ThreadPoolExecutor(worker_count, initializer=threadpool_limits, initargs=(1, "openmp"))
        try:
            futures = {(name, index): pool.submit(job, name, index) for name in names for index in range(model_count)}
            for (name, index), future in futures.items():
                yield name, index, future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _normalize_weights_by_class(sample_weight: np.ndarray, labels: Labels, mask: np.ndarray) -> np.ndarray:
    """Scale the weights of the samples in `mask` to a mean of 1 within each class. The other samples get 1.

    Reweighting a downsampled class changes only the odds, which the stack calibrates with the original weights. A base
    estimator ranks better without that extra variance.
    """
    normalized = np.ones(len(sample_weight))
    for class_index in np.unique(labels.class_indices[mask]):
        in_class = mask & (labels.class_indices == class_index)
        normalized[in_class] = sample_weight[in_class] / (sample_weight[in_class].mean() or 1)
    return normalized


class StackingEnsemble:
    """The stacks of several methods, and the selection of the best one.

    Attributes:
        stacks: By method name.
        best_method: The key of `stacks` that `select_best_method` chose.
    """

    def __init__(
        self,
        methods: Mapping[str, EnsembleSpec],
        logits: Mapping[str, CrossFitLogits],
        labels: Labels,
        folds: Folds,
        test_fold: int | None = None,
        *,
        labeled: LabeledDataset,
    ) -> None:
        """Fit the stacks on out-of-fold logits.

        Args:
            methods: By name.
            logits: The cross-fitted logits of every base estimator of `methods`.
            labels: The target.
            folds: The fold of each sample.
            test_fold: A fold whose labels neither stage may see. It requires nested `logits`.
            labeled: The samples.
        """
        mask = labels.training_mask & (folds.assignments != NO_FOLD) & (folds.assignments != test_fold)
        y = labels.y[mask]
        sample_weight = labeled.sample_weight[mask]
        leak_free_mask = ~labeled.artifacts.get_seen_outcome_mask(labeled.dataset)[mask]
        self._logits = {name: filter_by_test_fold(by_model, test_fold) for name, by_model in logits.items()}
        self._training_logits = {
            name: folds.compute_out_of_fold_logits(by_model, test_fold)[mask] for name, by_model in logits.items()
        }
        self.stacks = {
            name: Stack.fit(method.base_estimators, self._training_logits, y, sample_weight, leak_free_mask)
            for name, method in methods.items()
        }
        self.best_method = select_best_method(
            self.stacks, self._training_logits, y, sample_weight, labeled.groups[mask], leak_free_mask
        )

    def predict_training_rows(self) -> np.ndarray:
        """Return the best method's out-of-fold predictions for the samples that the stacks were fitted on."""
        return self.stacks[self.best_method].predict(self._training_logits)

    def predict(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Predict held-out samples or samples of the test fold, averaging the models that were fitted without them.

        Args:
            rows: Indices among all samples.

        Returns:
            Predictions of shape [len(rows), output_count] by method name. Those of `best_method` are also under `BEST`.
        """
        base_logits = {
            name: np.mean([logits[rows] for logits in by_model.values()], axis=0)
            for name, by_model in self._logits.items()
        }
        predictions = {name: stack.predict(base_logits) for name, stack in self.stacks.items()}
        return predictions | {BEST: predictions[self.best_method]}
