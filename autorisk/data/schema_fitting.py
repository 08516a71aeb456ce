"""Fitting of a source's fields, on only the events that training may see."""

import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorisk.clock import MAX_TIMESTAMP, MIN_TIMESTAMP
from autorisk.config import SourceConfig
from autorisk.data.external_sort import iter_batches_with_users
from autorisk.data.schema import EVENT_TIME_FIELD, FittedField, FittedSource, SourceReadOptions, create_fields
from autorisk.data.schema_io import get_field_file_path
from autorisk.data.text_amounts.extractor import AmountExtractor
from autorisk.data.text_amounts.fitting import fit_amount_extractor, sample_text_rows
from autorisk.fields.amount import AmountField
from autorisk.fields.text.field import TextField
from autorisk.io.sql import connect_duckdb
from autorisk.utils.concurrency import thread_map
from autorisk.utils.k_anonymity import (
    MIN_USERS_PER_NAME,
    ValueCounts,
    compute_min_group_size,
    compute_required_user_counts,
)
from autorisk.utils.personal_data import is_person_column, remove_personal_words
from autorisk.utils.ragged import find_group_starts

logger = logging.getLogger(__name__)

_MAX_SAMPLE_EVENTS = 500_000
_MIN_IDENTIFYING_KAPPA = 0.95  # chance-corrected agreement between a user's consecutive values
_MIN_LOGGED_SUPPRESSION_RATE = 0.01  # the fraction of a field's events whose values are not stored


def fit_source(
    name: str,
    source: SourceConfig,
    rows: TrainingRows,
    directory: Path,
    source_index: int,
    previous: FittedSource | None = None,
) -> FittedSource:
    """Fit each field of a source.

    Args:
        name: The source's name in the config.
        source: The source's config.
        rows: The events to fit on.
        directory: The store's directory, into which fields write their files.
        source_index: The source's position in the schema, which is in the names of those files.
        previous: The source in the model of a warm start, whose amounts in text are read instead of finding new ones.
    """
    fields = []
    amount_fields: list[FittedField] = []
    extractors = []
    for field_index, plugin in enumerate(create_fields(name, source)):
        spec = source.fields[plugin.name]
        title = " ".join(dict.fromkeys([plugin.name, spec.column]))
        get_file_path = partial(get_field_file_path, directory, source_index, field_index)
        column = TrainingColumn(rows, f"f{field_index}", title, directory, get_file_path)
        settings = plugin.settings.model_dump(mode="json")
        state = plugin.fit(column)
        fields.append(
            FittedField(
                plugin.name,
                spec.kind,
                settings,
                state,
                is_identifying=column.is_identifying(),
                marginal_token_rate=column.marginal_token_rate,
            )
        )
        fitted_plugin = fields[-1].plugin
        if isinstance(fitted_plugin, TextField) and fitted_plugin.settings.numbers:
            reserved_names = [*source.fields, *(field.name for field in amount_fields)]
            extractor, new_fields = _fit_text_amounts(fitted_plugin, column, reserved_names, previous)
            extractors += [extractor] if new_fields else []
            amount_fields += new_fields
        if column.suppression_rate >= _MIN_LOGGED_SUPPRESSION_RATE:
            logger.info(
                "%s.%s: the values of %.0f%% of its events may identify people, so the model does not store them; "
                "if they cannot, give the field `personal: false`",
                name,
                plugin.name,
                100 * column.suppression_rate,
            )
    fields += amount_fields
    if not source.time:
        return FittedSource(name, rows.read_options, fields, amount_extractors=extractors)
    fields.append(FittedField(EVENT_TIME_FIELD, "time", {}, {}))
    return FittedSource(name, rows.read_options, fields, rows.first_time, rows.last_time, extractors)


def _fit_text_amounts(
    text_field: TextField, column: TrainingColumn, reserved_names: list[str], previous: FittedSource | None
) -> tuple[AmountExtractor, list[FittedField]]:
    """Return the extractor of a fitted text field, and an amount field for each of its `field_names`."""
    texts, user_indices = column.sample()
    sampled_rows = sample_text_rows(user_indices)
    texts = texts.take(sampled_rows)
    user_indices = user_indices[sampled_rows]
    if previous:
        extractors = {extractor.text_field: extractor for extractor in previous.amount_extractors}
        extractor = extractors.get(text_field.name, AmountExtractor(text_field.name, {}, []))
    else:
        min_users = compute_min_group_size(len(np.unique(user_indices)), text_field.settings.min_count)
        extractor = fit_amount_extractor(
            text_field.name, texts, user_indices, min_users, text_field.has_word, reserved_names
        )
    if not extractor.field_names:
        return extractor, []
    settings = AmountField.Settings.parse({})
    fields = []
    for name, amounts in zip(extractor.field_names, extractor.extract_amounts(texts), strict=True):
        state = AmountField(name, settings).fit_amounts(amounts.drop_null().to_numpy())
        fields.append(FittedField(name, "amount", settings.model_dump(mode="json"), state))
    return extractor, fields


class TrainingRows:
    """The rows of a sorted table that are known before their user's training cutoff.

    Attributes:
        masks: For each batch of the table, True for the training rows.
        event_counts: The number of training rows of each user, shape [user_count].
        first_time: The time of the first training row, in microseconds since 1970.
        last_time: The time of the last training row.
    """

    def __init__(
        self,
        read_options: SourceReadOptions,
        table: pa.Table,
        offsets: np.ndarray,
        cutoff_times: np.ndarray,
        user_ids: pa.Array,
    ) -> None:
        """Select the training rows.

        Args:
            read_options: How the source is read.
            table: The source's events, sorted by user and time.
            offsets: The CSR offsets of `table`, shape [user_count + 1].
            cutoff_times: Each user's training cutoff, shape [user_count].
            user_ids: Each user's id.
        """
        self.read_options = read_options
        self.user_ids = user_ids
        self._table = table
        self._offsets = offsets

        self.masks: list[np.ndarray] = []
        self.event_counts = np.zeros(len(cutoff_times), np.int64)
        self.first_time = MAX_TIMESTAMP
        self.last_time = MIN_TIMESTAMP
        for batch, user_indices in iter_batches_with_users(table, offsets):
            if read_options.has_time:
                known_times = read_options.compute_known_times(batch)
                mask = read_options.get_visible_mask(batch["time"].to_numpy(), known_times, cutoff_times[user_indices])
            else:
                mask = cutoff_times[user_indices] > MIN_TIMESTAMP
            if read_options.snapshot:
                mask &= ~batch["empty"].to_numpy(zero_copy_only=False)
            if read_options.has_time:
                times = batch["time"].to_numpy()
                self.first_time = int(times.min(initial=self.first_time, where=mask))
                self.last_time = int(times.max(initial=self.last_time, where=mask))
            self.masks.append(mask)
            np.add.at(self.event_counts, user_indices[mask], 1)

    def iter_batches(self, column_name: str) -> Iterator[pa.RecordBatch]:
        """Yield the `user` index and one column's `value` for the training rows. No user spans two batches."""
        batches = iter_batches_with_users(self._table, self._offsets)
        for (batch, user_indices), mask in zip(batches, self.masks, strict=True):
            pairs = pa.record_batch({"user": user_indices, "value": batch[column_name]})
            yield pairs if mask.all() else pairs.filter(pa.array(mask))

    def get_batch_schema(self, column_name: str) -> pa.Schema:
        """Return the schema of `iter_batches(column_name)`."""
        return pa.schema({"user": pa.int64(), "value": self._table[column_name].type})


class TrainingColumn:
    """The training values of one field. It implements `plugins.Column`, the argument of `Field.fit`.

    Attributes:
        marginal_token_rate: After `shared_values`, the fraction of events whose value has exactly enough users.
        suppression_rate: After `shared_values`, the fraction of events whose value has `min_users` users but was
            omitted because it may identify someone.
    """

    def __init__(
        self,
        rows: TrainingRows,
        column_name: str,
        title: str,
        temporary_directory: Path,
        get_file_path: Callable[[str], Path],
    ) -> None:
        """Wrap one column of `rows`.

        Args:
            rows: The source's training rows.
            column_name: The column in the sorted table, such as `f0`.
            title: The field's names in the config and in the input file, which suggest whether it holds personal data.
            temporary_directory: Where DuckDB may spill.
            get_file_path: Maps a state key to the path of the field's file.
        """
        self._rows = rows
        self._column_name = column_name
        self._title = title
        self._temporary_directory = temporary_directory
        self._get_file_path = get_file_path
        self._user_count = int(np.count_nonzero(rows.event_counts))
        self.marginal_token_rate = 0.0
        self.suppression_rate = 0.0

    def shared_values(self, min_users: int, personal: bool | None = None) -> pa.Array:
        """Return the unique values that may be stored, most frequent first."""
        counts, event_counts = self._count_values(min_users)
        user_counts = counts.users_per_value
        total_event_count = self._rows.event_counts.sum()
        required_user_counts = np.full(len(event_counts), min_users)
        if personal:
            required_user_counts = user_counts + 1
        elif personal is None and counts.values.type in (pa.string(), pa.large_string()):
            required_user_counts = compute_required_user_counts(self._title, counts, self._rows.user_ids, min_users)
            self.suppression_rate = float(event_counts[user_counts < required_user_counts].sum() / total_event_count)
        self.marginal_token_rate = float(event_counts[user_counts == required_user_counts].sum() / total_event_count)
        return counts.values.filter(user_counts >= required_user_counts)

    def shared_texts(self, min_users: int, personal: bool | None = None) -> tuple[pa.Array, np.ndarray, int]:
        """Return `sample()` without personal names, and the number of users that a word needs to be stored."""
        texts, user_indices = self.sample()
        if personal is False:
            return texts, user_indices, min_users
        encoded = texts.dictionary_encode()
        texts = remove_personal_words(encoded.dictionary, self._rows.user_ids).take(encoded.indices)
        if personal or (is_person_column(self._title) and min_users > 1):
            return texts, user_indices, max(min_users, MIN_USERS_PER_NAME)
        return texts, user_indices, compute_min_group_size(self._user_count, min_users)

    def sample(self) -> tuple[pa.Array, np.ndarray]:
        """Return a bounded, seeded sample of the non-null values, and the user index of each."""
        return self._sampled_rows["value"].combine_chunks(), self._sampled_rows["user"].to_numpy()

    def file(self, key: str) -> Path:
        """Return the path at which the field may store a large file."""
        return self._get_file_path(key)

    def is_identifying(self) -> bool:
        """Return whether the value is nearly constant for a user and varies between users, like a device id.

        The statistic is Cohen's kappa between the consecutive values of each user.
        """
        values, user_indices = self.sample()
        is_same_user = user_indices[1:] == user_indices[:-1]
        if not is_same_user.any():
            return False
        codes = values.dictionary_encode().indices.to_numpy()
        agreement = np.mean((codes[1:] == codes[:-1])[is_same_user])
        chance_agreement = np.sum(np.square(np.bincount(codes) / len(codes)))
        if chance_agreement >= 1:
            return False
        return bool((agreement - chance_agreement) / (1 - chance_agreement) >= _MIN_IDENTIFYING_KAPPA)

    @cached_property
    def _sampled_rows(self) -> pa.Table:
        rng = np.random.default_rng(0)
        probability = _MAX_SAMPLE_EVENTS / max(1, int(self._rows.event_counts.sum()))
        batches = [
            batch.filter(rng.random(len(batch)) < probability) for batch in self._rows.iter_batches(self._column_name)
        ]
        return pa.Table.from_batches(batches, self._rows.get_batch_schema(self._column_name)).drop_null()

    def _count_values(self, min_users: int) -> tuple[ValueCounts, np.ndarray]:
        """Return the user counts and the event counts of the values with `min_users` users, most frequent first."""
        empty_batch = pa.RecordBatch.from_pylist([], self._rows.get_batch_schema(self._column_name))
        batch_counts = pa.RecordBatchReader.from_batches(
            _count_batch_values(empty_batch).schema,
            thread_map(_count_batch_values, self._rows.iter_batches(self._column_name)),
        )
        with connect_duckdb(self._temporary_directory) as connection:
            connection.register("batch_counts", batch_counts)
            connection.execute(
                """CREATE TEMP TABLE totals AS
                SELECT value, sum(user_count)::BIGINT AS user_count, sum(event_count)::BIGINT AS event_count
                FROM batch_counts GROUP BY value"""
            )
            [(pair_count,)] = connection.sql("SELECT coalesce(sum(user_count), 0) FROM totals").fetchall()
            query = "SELECT * FROM totals WHERE user_count >= $min_users ORDER BY event_count DESC, value"
            totals = connection.sql(query, params={"min_users": min_users}).to_arrow_table()
        counts = ValueCounts(
            values=totals["value"].combine_chunks(),
            users_per_value=totals["user_count"].to_numpy(),
            user_count=self._user_count,
            pair_count=pair_count,
        )
        return counts, totals["event_count"].to_numpy()


def _count_batch_values(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Count the users and the events of each non-null value in one batch."""
    if batch["value"].null_count:
        batch = batch.drop_null()
    encoded = batch["value"].dictionary_encode()
    codes = encoded.indices.to_numpy()
    value_count = len(encoded.dictionary)
    user_value_pairs = np.sort(batch["user"].to_numpy() << 32 | codes)
    unique_pairs = user_value_pairs[find_group_starts(user_value_pairs)]
    return pa.record_batch(
        {
            "value": encoded.dictionary,
            "user_count": np.bincount(unique_pairs & (2**32 - 1), minlength=value_count),
            "event_count": np.bincount(codes, minlength=value_count),
        }
    )
