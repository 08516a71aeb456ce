"""The named aggregates of any samples, as a table. It needs no labels, no scorer and no network."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorisk.artifacts.dataset_loading import open_dataset
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.artifacts.model_directory import save_table_config
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import Config, FieldSpec, load_config
from autorisk.data.build import prepare_training_store
from autorisk.data.cutoffs import load_samples
from autorisk.data.dataset import DataSelection, Dataset
from autorisk.data.event_store import EventStore
from autorisk.data.samples import SampleKeys
from autorisk.data.schema_io import copy_field_files, load_schema, save_schema
from autorisk.data.splits import get_oot_start
from autorisk.errors import InputError
from autorisk.features.aggregates import AggregateTransformer
from autorisk.scoring.scorer_format import SCORER_FORMAT
from autorisk.utils.artifact_format import ArtifactFormat
from autorisk.utils.progress import log_progress
from autorisk.utils.temporary_directory import create_temporary_directory

_FEATURES_DIRECTORY = "features"
# The aggregates are stored as in a scorer, so the two formats have one version. There is no legacy fingerprint.
_FEATURES_FORMAT = ArtifactFormat(
    "features directory", "features.json", SCORER_FORMAT.version, "copy the model directory again", lambda *_: ""
)
_SAMPLE_CHUNK_SIZE = 16_384
_DICTIONARY_COLUMNS = ("name", "source", "field", "secondary_field", "statistic", "window", "value", "unit")


class FeatureExtractor:
    """Computes the aggregates that were selected for a model. The columns are the same for all data.

    Args:
        model_directory: Holds the schema, the table settings and the output of `save_aggregates`.
        run_directory: The run that provides the default samples and events, if there is one.
    """

    def __init__(self, model_directory: Path, run_directory: RunDirectory | None = None) -> None:
        self.model_directory = model_directory
        self.run_directory = run_directory or RunDirectory(model_directory)
        self.schema = load_schema(model_directory)
        directory = model_directory / _FEATURES_DIRECTORY
        with _FEATURES_FORMAT.read_directory(directory) as metadata:
            # Only the scorers of formats that predate this directory depend on `model_max_events`.
            transformer = AggregateTransformer.load(directory, metadata["format"], model_max_events=0)
        assert transformer
        self._transformer = transformer

    @property
    def feature_names(self) -> list[str]:
        """The names of the aggregates, in output order."""
        return [column.name for column in self._transformer.columns]

    def build_dictionary(self) -> pa.Table:
        """Return the data dictionary: one row of strings for each aggregate, in output order."""
        columns = self._transformer.columns
        return pa.table(
            {
                key: pa.array([getattr(column, key) for column in columns], pa.string())
                for key in (*_DICTIONARY_COLUMNS, "description")
            }
        )

    def open_dataset(self, selection: DataSelection) -> AbstractContextManager[Dataset]:
        """Open the run's own events and samples, with the replacements in `selection`."""
        return open_dataset(self.run_directory, self.model_directory, self.schema, selection)

    def compute_matrix(self, dataset: Dataset) -> np.ndarray:
        """Return float32 aggregates of shape [sample_count, feature_count], with NaN where one is undefined."""
        return self._transformer.transform(dataset.store, dataset.iter_sequences(self._transformer.max_events))

    def iter_tables(self, dataset: Dataset) -> Iterator[pa.Table]:
        """Yield the key columns and the aggregates of the samples, in order and in chunks. NaN becomes null."""
        sample_count = len(dataset.samples)
        starts = range(0, sample_count, _SAMPLE_CHUNK_SIZE)
        tables = (self._build_table(dataset.select(slice(start, start + _SAMPLE_CHUNK_SIZE))) for start in starts)
        return log_progress(tables, "Finished", "samples", sample_count)

    def _build_table(self, dataset: Dataset) -> pa.Table:
        columns = np.ascontiguousarray(self.compute_matrix(dataset).T)
        arrays = [pa.array(values, from_pandas=True) for values in columns]
        return pa.table(dataset.samples.get_key_columns() | dict(zip(self.feature_names, arrays, strict=True)))


def fit_aggregates(config: Config, store: EventStore) -> AggregateTransformer:
    """Select the aggregates on the samples of `config` that are not held out."""
    samples = load_samples(config, store) if config.samples else SampleKeys(store.user_ids)
    training_mask = ~samples.get_held_out_mask(get_oot_start(config, store.timestamp_kinds, samples))
    if not training_mask.any():  # a run may hold out all its samples and only pretrain
        samples = SampleKeys(store.user_ids)
        training_mask = np.ones(len(samples), bool)
    return AggregateTransformer.fit(Dataset(config, store, samples), training_mask)


def save_aggregates(transformer: AggregateTransformer, model_directory: Path) -> None:
    """Save the selected aggregates in a subdirectory, which the model's fingerprint does not cover."""
    with _FEATURES_FORMAT.write_directory(model_directory / _FEATURES_DIRECTORY, {}) as temporary_directory:
        transformer.save(temporary_directory)


def load_extractor(artifacts: ModelArtifacts) -> FeatureExtractor:
    """Return the extractor of a trained model. A run whose model has no saved aggregates selects them first."""
    if not (artifacts.model_directory / _FEATURES_DIRECTORY).exists():
        if not artifacts.run_directory.config_path.exists():
            raise InputError(
                f"{artifacts.path}: has no saved aggregates; run `autorisk features` once on the run that it came "
                "from, and copy the model directory again"
            )
        with artifacts.open_dataset(DataSelection()) as dataset, artifacts.run_directory.lock():
            save_aggregates(fit_aggregates(dataset.config, dataset.store), artifacts.model_directory)
    return FeatureExtractor(artifacts.model_directory, artifacts.run_directory)


@contextmanager
def fit_extractor(config: Config) -> Iterator[FeatureExtractor]:
    """Fit the vocabularies and select the aggregates, in a temporary run without a network."""
    with create_temporary_directory() as directory:
        run_directory = RunDirectory(directory / "run")
        model_directory = run_directory.model_directory
        with run_directory.claim_for_training(_remove_text_encoders(config)) as stored_config:
            store = prepare_training_store(stored_config, run_directory.store_directory)
            store.log_dropped_rows()
            model_directory.mkdir()
            save_schema(store.schema, model_directory)
            copy_field_files(store.schema, model_directory)
            save_table_config(stored_config, model_directory)
            save_aggregates(fit_aggregates(stored_config, store), model_directory)
        del store  # unmaps the files, whose pages would otherwise count twice as resident memory
        yield FeatureExtractor(model_directory, run_directory)


def _remove_text_encoders(config: Config) -> Config:
    """Return a copy in which pretrained text fields are plain text fields. Aggregates do not use their vectors."""
    content = config.model_dump()
    for source_name, source in config.sources.items():
        for field_name, spec in source.fields.items():
            if spec.pretrained:
                content["sources"][source_name]["fields"][field_name] = spec.model_dump(
                    include=set(FieldSpec.model_fields)
                )
    return load_config(content)
