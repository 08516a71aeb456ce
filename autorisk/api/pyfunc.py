"""The MLflow loader module of an exported model."""

from pathlib import Path
from typing import Any

import pandas as pd

from autorisk.api.run import Run
from autorisk.config import SourceConfig
from autorisk.utils.serialization import read_json

MODEL_DIRECTORY = "model"
SETTINGS_FILE = "export.json"
_OMITTED_COLUMNS = ["user", "id", "as_of", "trained_on"]


class ScoringModel:
    """Scores rows that each hold one sample with its events. `directory` is the `data` of the MLflow model."""

    def __init__(self, directory: Path) -> None:
        self._run = Run(directory / MODEL_DIRECTORY)
        self._config = self._run.read_table_config()
        self._settings = read_json(directory / SETTINGS_FILE)

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return the columns of `autorisk score` from `events` on, with the index of `model_input`.

        Args:
            model_input: The samples' `as_of`, features and baseline, and for each source a column with lists of
                events. An event maps the source's column names to values.
            params: `reasons` and `allow_drift`, as for `Run.score`.
        """
        # Each row is a user of its own, so that it never sees the events of another row.
        row_ids = [f"row{index}" for index in range(len(model_input))]
        sources = {
            name: _flatten_events(model_input[name], row_ids, source) for name, source in self._config.sources.items()
        }
        assert self._config.samples
        key_columns = dict.fromkeys(filter(None, [self._config.samples.user, self._config.samples.id]), row_ids)
        samples = model_input.drop(columns=list(sources)).reset_index(drop=True).assign(**key_columns)
        scores = self._run.score(sources=sources, samples=samples, **self._settings, **(params or {})).to_pandas()
        return scores.drop(columns=_OMITTED_COLUMNS, errors="ignore").set_index(model_input.index)


def _flatten_events(event_lists: pd.Series, row_ids: list[str], source: SourceConfig) -> pd.DataFrame:
    records = [
        {**event, source.user: row_id} for row_id, events in zip(row_ids, event_lists, strict=True) for event in events
    ]
    if not records:
        return pd.DataFrame(columns=source.columns, dtype=str)
    return pd.DataFrame(records, dtype=object)  # inference would convert integer codes with nulls to floats


def _load_pyfunc(data_path: str) -> ScoringModel:
    """Load the model. MLflow calls the function of this name."""
    return ScoringModel(Path(data_path))
