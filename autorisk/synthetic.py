"""A synthetic lending dataset for tutorials, tests and load tests. Accuracy on it says nothing about real data.

All users have the same event types at similar rates. The default probability depends on three kinds of signal:
marginal (income, the wallet balance in SMS, lending apps and their install dates), sequential (a cash withdrawal soon
after the salary), and cross-source (an overdue notice by SMS that no repayment follows).
"""

import os
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from autorisk.errors import InputError
from autorisk.utils.atomic_io import atomic_write

_START_TIME = np.datetime64("2023-01-01", "s")
_OOT_START_TIME = np.datetime64("2024-09-01", "s")
_DAY_COUNT = 730
_MONTH_COUNT = 24
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400
_USER_CHUNK_SIZE = 10_000
_SEGMENT_COUNT = 8
_APP_COUNT = 400
_LENDING_APP_COUNT = 20
_SNAPSHOT_COUNT = 2
_ITEMS_BY_CATEGORY = {
    "groceries": ["fresh milk", "rye bread", "rice 5 kg", "green tea", "鸡蛋 12 个"],
    "transport": ["metro ticket", "taxi ride", "diesel fuel", "bus pass"],
    "dining": ["noodle lunch", "coffee to go", "pizza delivery", "火锅"],
    "utilities": ["power bill", "water bill", "mobile top up"],
    "clothes": ["running shoes", "winter coat", "cotton shirt"],
    "health": ["pharmacy", "dental visit", "gym month"],
    "games": ["game credits", "lottery ticket", "sports bet"],
    "travel": ["hotel night", "train ticket", "flight ticket"],
}
_MEDIAN_AMOUNT_BY_TRANSFER_TYPE = {"salary": 2500, "cash": -400, "repayment": -250}
_CHANNELS = ["card", "mobile", "online", "branch"]
# The sender, and the text before and after a number.
_ORDINARY_SMS_TEMPLATES = [
    ("shop", "Your order ", " has shipped and arrives soon"),
    ("bank", "Your one-time code is ", ". Never share it"),
    ("carrier", "Top up received, reference ", ""),
    ("courier", "您的快递 ", " 已到达"),
]
_WALLET_SENDER = "carrier"  # Its messages end with the wallet balance.
_APP_CATEGORIES = ["shopping", "maps", "food", "tools", "social", "fitness", "games", "travel", "lending"]
_MEAN_APP_AGE_DAYS = 200
_OVERDUE_SMS_TEMPLATE = ("lender", "Your payment is overdue ", " days. Please repay today")
_MAIN_CONFIG_FILENAME = "config.yaml"
_SINGLE_SOURCE_CONFIGS = (
    "transactions.yaml",
    "applist.yaml",
    "applist_bert.yaml",
    "sms.yaml",
    "profile_text.yaml",
    "fraud.yaml",
)


def synth(folder: str | os.PathLike[str], users: int = 2000, seed: int = 0) -> Path:
    """Write the synthetic tables and their configs.

    Args:
        folder: The output directory, which must be empty or not exist.
        users: The number of users. Each has one loan.
        seed: The random seed, at least 0.

    Returns:
        The path of config.yaml, which uses all sources.
    """
    output_directory = Path(os.path.abspath(folder))
    if users < 1 or seed < 0:
        raise InputError(f"found {users} users and seed {seed}; give at least 1 user and a seed of 0 or more")
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise InputError(f"{output_directory}: is not empty; give a new directory")
    with atomic_write(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        _write_tables(temporary_directory, users, seed)
        _copy_config("lender.yaml", temporary_directory / _MAIN_CONFIG_FILENAME)
        for filename in _SINGLE_SOURCE_CONFIGS:
            _copy_config(filename, temporary_directory / filename)
    return output_directory / _MAIN_CONFIG_FILENAME


def _write_tables(directory: Path, user_count: int, seed: int) -> None:
    with ExitStack() as exit_stack:
        writers: dict[str, pq.ParquetWriter | pyarrow.csv.CSVWriter] = {}
        for start in range(0, user_count, _USER_CHUNK_SIZE):
            rng = np.random.default_rng([seed, start])
            generator = _UserGenerator(start, min(_USER_CHUNK_SIZE, user_count - start), rng)
            for filename, table in generator.generate_tables().items():
                if filename not in writers:
                    writer_class = pyarrow.csv.CSVWriter if filename.endswith(".csv") else pq.ParquetWriter
                    writers[filename] = exit_stack.enter_context(writer_class(str(directory / filename), table.schema))
                writers[filename].write_table(table)


def _copy_config(resource_name: str, output_path: Path) -> None:
    text = files("autorisk.configs").joinpath(resource_name).read_text(encoding="utf-8")
    output_path.write_text(text.replace("../data/synthetic/", ""), encoding="utf-8")


def _convert_to_datetimes(seconds_since_start: np.ndarray) -> np.ndarray:
    return _START_TIME + seconds_since_start.astype("timedelta64[s]")


class _EventTimes(NamedTuple):
    """The user index and the time, in seconds since `_START_TIME`, of each of several events."""

    user_indices: np.ndarray
    times: np.ndarray


class _UserGenerator:
    """Generates the tables of consecutive users from their latent variables."""

    def __init__(self, first_user_index: int, user_count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._balance_rng, self._install_rng = rng.spawn(2)
        self._user_count = user_count
        self._account_ids = np.arange(first_user_index, first_user_index + user_count) + 1
        self._wealth, self._credit_demand = rng.normal(size=(2, user_count))
        # The probabilities of withdrawing cash soon after a salary, and of ignoring an overdue notice.
        self._impulsiveness, self._delinquency = rng.beta(0.5, 0.8, (2, user_count))
        self._segments = rng.integers(_SEGMENT_COUNT, size=user_count)

    def generate_tables(self) -> dict[str, pa.Table]:
        """Return the tables by filename."""
        overdue_notices = self._sample_events(self._rng.poisson(8, self._user_count))
        tables = {
            "transactions.parquet": self._generate_transactions(overdue_notices),
            "sms.parquet": self._generate_sms(overdue_notices),
            "apps.parquet": self._generate_app_snapshots(),
            "loans.csv": self._generate_loans(),
        }
        tables["launches.parquet"] = self._generate_app_launches(tables["loans.csv"])
        return tables | {"payments.parquet": self._generate_payments()}

    def _repeat_users(self, counts: np.ndarray | int) -> np.ndarray:
        return np.repeat(np.arange(self._user_count), counts)

    def _sample_times(self, count: int) -> np.ndarray:
        """Return uniformly distributed times between 07:00 and 23:00."""
        days = self._rng.integers(_DAY_COUNT, size=count)
        return days * _SECONDS_PER_DAY + self._rng.integers(7 * _SECONDS_PER_HOUR, 23 * _SECONDS_PER_HOUR, count)

    def _sample_events(self, counts_per_user: np.ndarray) -> _EventTimes:
        user_indices = self._repeat_users(counts_per_user)
        return _EventTimes(user_indices, self._sample_times(len(user_indices)))

    def _sample_responses(self, triggers: _EventTimes, probability_per_user: np.ndarray) -> _EventTimes:
        """Return one event per trigger: within four hours after it with the user's probability, else at any time."""
        count = len(triggers.times)
        prompt_times = triggers.times + self._rng.integers(600, 4 * _SECONDS_PER_HOUR, count)
        is_prompt = self._rng.random(count) < probability_per_user[triggers.user_indices]
        return _EventTimes(triggers.user_indices, np.where(is_prompt, prompt_times, self._sample_times(count)))

    def _sample_salaries(self) -> _EventTimes:
        user_indices = self._repeat_users(_MONTH_COUNT)
        months = np.tile(np.arange(_MONTH_COUNT), self._user_count)
        paydays = self._rng.integers(28, size=self._user_count)
        times_of_day = self._rng.integers(8 * _SECONDS_PER_HOUR, 12 * _SECONDS_PER_HOUR, len(user_indices))
        return _EventTimes(user_indices, (months * 30 + paydays[user_indices]) * _SECONDS_PER_DAY + times_of_day)

    def _generate_transactions(self, overdue_notices: _EventTimes) -> pa.Table:
        rng = self._rng
        purchases = self._sample_events(rng.poisson(rng.lognormal(4.1, 0.6, self._user_count)))
        purchase_count = len(purchases.times)
        is_preferred_category = rng.random(purchase_count) < 0.4
        random_categories = rng.integers(len(_ITEMS_BY_CATEGORY), size=purchase_count)
        categories = np.where(is_preferred_category, self._segments[purchases.user_indices], random_categories)
        category_sizes = np.array([len(items) for items in _ITEMS_BY_CATEGORY.values()])
        item_indices = np.cumsum(category_sizes)[categories] - 1 - rng.integers(category_sizes[categories])

        salaries = self._sample_salaries()
        withdrawals = self._sample_responses(salaries, self._impulsiveness)
        repayments = self._sample_responses(overdue_notices, 1 - self._delinquency)
        transfers = [salaries, withdrawals, repayments]  # In the order of `_MEDIAN_AMOUNT_BY_TRANSFER_TYPE`.
        transfer_types = np.repeat(np.arange(len(transfers)), [len(events.times) for events in transfers])

        user_indices = np.concatenate([events.user_indices for events in [purchases, *transfers]])
        times = np.concatenate([events.times for events in [purchases, *transfers]])
        row_count = len(times)
        is_preferred_channel = rng.random(row_count) < 0.5
        random_channels = rng.integers(len(_CHANNELS), size=row_count)
        channels = np.where(is_preferred_channel, self._segments[user_indices] % len(_CHANNELS), random_channels)
        load_delays = rng.integers(60, _SECONDS_PER_DAY, row_count)
        median_transfer_amounts = np.array(list(_MEDIAN_AMOUNT_BY_TRANSFER_TYPE.values()))[transfer_types]
        median_amounts = np.concatenate([-8.0 * (1 + categories), median_transfer_amounts])
        amounts = median_amounts * np.exp(0.3 * self._wealth[user_indices] + rng.normal(0, 0.4, row_count))

        type_names = pa.array([*_ITEMS_BY_CATEGORY, *_MEDIAN_AMOUNT_BY_TRANSFER_TYPE])
        item_names = [name for names in _ITEMS_BY_CATEGORY.values() for name in names]
        nullable_item_names = pa.array(item_names + [None] * len(transfers))
        columns = {
            "account_id": self._account_ids[user_indices],
            "booked_at": _convert_to_datetimes(times),
            "loaded_at": _convert_to_datetimes(times + load_delays),
            "type": type_names.take(np.concatenate([categories, len(_ITEMS_BY_CATEGORY) + transfer_types])),
            "channel": pa.array(_CHANNELS).take(channels),
            "amount": np.round(amounts, 2),
            "item_name": nullable_item_names.take(np.concatenate([item_indices, len(item_names) + transfer_types])),
        }
        return pa.table(columns).take(np.argsort(times, kind="stable"))

    def _generate_sms(self, overdue_notices: _EventTimes) -> pa.Table:
        rng = self._rng
        messages = self._sample_events(rng.poisson(20, self._user_count))
        message_count = len(messages.times)
        notice_count = len(overdue_notices.times)
        ordinary_templates = rng.integers(len(_ORDINARY_SMS_TEMPLATES), size=message_count)
        template_indices = np.concatenate([ordinary_templates, np.full(notice_count, len(_ORDINARY_SMS_TEMPLATES))])
        reference_numbers = rng.integers(10**5, 10**6, message_count)
        overdue_days = rng.choice([7, 30, 60, 90], notice_count)
        numbers = pa.array(np.concatenate([reference_numbers, overdue_days])).cast(pa.string())
        template_columns = zip(*_ORDINARY_SMS_TEMPLATES, _OVERDUE_SMS_TEMPLATE, strict=True)
        senders, prefixes, suffixes = (pa.array(column).take(template_indices) for column in template_columns)
        times = np.concatenate([messages.times, overdue_notices.times])
        user_indices = np.concatenate([messages.user_indices, overdue_notices.user_indices])
        suffixes = pc.if_else(pc.equal(senders, _WALLET_SENDER), self._generate_balance_texts(user_indices), suffixes)
        columns = {
            "account_id": self._account_ids[user_indices],
            "received_at": _convert_to_datetimes(times),
            "sender": senders,
            "body": pc.binary_join_element_wise(prefixes, numbers, suffixes, ""),
        }
        return pa.table(columns).take(np.argsort(times, kind="stable"))

    def _generate_balance_texts(self, user_indices: np.ndarray) -> pa.Array:
        """Return a sentence for each of `user_indices`, with a wallet balance that increases with wealth."""
        balances = self._balance_rng.lognormal(7.5 + 0.8 * self._wealth[user_indices], 0.3)
        return pa.array([f". New balance is Ksh{balance:,.2f}" for balance in balances])

    def _compute_app_probabilities(self) -> np.ndarray:
        """Return a power law that favours the apps of each user's segment, shape [user_count, app_count]."""
        app_indices = np.arange(_APP_COUNT)
        segment_factors = np.where(app_indices % _SEGMENT_COUNT == self._segments[:, None], 2.0, 0.3)
        probabilities = 1.5 / (app_indices + 3) ** 0.8 * segment_factors
        probabilities[:, -_LENDING_APP_COUNT:] = 0.08 * np.exp(0.8 * self._credit_demand[:, None])
        return probabilities

    def _generate_app_snapshots(self) -> pa.Table:
        """Return one list of installed apps per user and year."""
        probabilities = self._compute_app_probabilities()
        has_app = self._rng.random(probabilities.shape) < probabilities
        user_indices = self._repeat_users(_SNAPSHOT_COUNT)
        years = np.tile(np.arange(_SNAPSHOT_COUNT), self._user_count)
        is_installed = has_app[user_indices] & (self._rng.random((len(user_indices), _APP_COUNT)) < 0.9)
        offsets = np.append(0, is_installed.sum(axis=1).cumsum()).astype(np.int32)
        times = years * 365 * _SECONDS_PER_DAY + self._sample_times(len(user_indices)) // 3
        app_indices = is_installed.nonzero()[1]
        is_lending = app_indices >= _APP_COUNT - _LENDING_APP_COUNT
        categories = pa.array(_APP_CATEGORIES).take(np.where(is_lending, _SEGMENT_COUNT, app_indices % _SEGMENT_COUNT))
        install_times = self._sample_install_times(times, is_installed)
        return pa.table(
            {
                "account_id": self._account_ids[user_indices],
                "collected_at": _convert_to_datetimes(times),
                "app_name_encoded": pa.ListArray.from_arrays(offsets, app_indices + 1),
                "app_category": pa.ListArray.from_arrays(offsets, categories),
                "installed_at": pa.ListArray.from_arrays(offsets, _convert_to_datetimes(install_times)),
            }
        )

    def _sample_install_times(self, snapshot_times: np.ndarray, is_installed: np.ndarray) -> np.ndarray:
        """Return the install time of each true entry of `is_installed`. Credit demand makes lending apps more recent.

        Args:
            snapshot_times: Seconds since `_START_TIME`, shape [user_count * _SNAPSHOT_COUNT].
            is_installed: Shape [len(snapshot_times), _APP_COUNT].
        """
        is_installed = is_installed.reshape(self._user_count, _SNAPSHOT_COUNT, _APP_COUNT)
        age_days = self._install_rng.exponential(_MEAN_APP_AGE_DAYS, is_installed.shape)
        age_days[..., -_LENDING_APP_COUNT:] *= np.exp(-1 - self._credit_demand)[:, None, None]
        times = snapshot_times.reshape(self._user_count, -1, 1) - (age_days * _SECONDS_PER_DAY).astype(np.int64)
        for index in range(1, _SNAPSHOT_COUNT):  # An app of the previous snapshot keeps its install time.
            times[:, index] = np.where(is_installed[:, index - 1], times[:, index - 1], times[:, index])
        return times[is_installed]

    def _generate_app_launches(self, loans: pa.Table) -> pa.Table:
        """Return one row per loan, with the apps launched before it. Impulsive users tend to repeat a launch."""
        rng = self._rng
        launch_counts = 5 + rng.poisson(25, self._user_count)
        user_indices = self._repeat_users(launch_counts)
        # Inverse transform sampling for all users at once: user i's CDF runs from i to i + 1.
        probabilities = self._compute_app_probabilities()
        cumulative_probabilities = (probabilities / probabilities.sum(axis=1, keepdims=True)).cumsum()
        draws = user_indices + rng.random(len(user_indices))
        app_ids = 1 + np.searchsorted(cumulative_probabilities, draws) % _APP_COUNT
        is_repeat = rng.random(len(user_indices)) < 0.6 * self._impulsiveness[user_indices]
        is_repeat &= user_indices == np.roll(user_indices, 1)
        launched_ids = pa.array(np.where(is_repeat, np.roll(app_ids, 1), app_ids))
        launched_names = pc.binary_join_element_wise("com.example.app", launched_ids.cast(pa.string()), "")
        offsets = np.append(0, launch_counts.cumsum()).astype(np.int32)
        return (
            loans.select(["account_id", "applied_at", "default"])
            .append_column("is_oot", pc.greater_equal(loans["applied_at"], _OOT_START_TIME))
            .append_column("app_name_encoded", pa.ListArray.from_arrays(offsets, launched_ids))
            .append_column("app_name", pa.ListArray.from_arrays(offsets, launched_names))
        )

    def _generate_payments(self) -> pa.Table:
        """Return labelled payments. A fraudulent one tends to be large for its account, and to use a new device."""
        rng = self._rng
        user_indices, times = self._sample_events(1 + rng.poisson(15, self._user_count))
        count = len(times)
        account_ids = self._account_ids[user_indices]
        is_fraud = rng.random(count) < 0.05
        is_new_device = rng.random(count) < np.where(is_fraud, 0.6, 0.1)
        device_numbers = 1000 * account_ids + np.where(is_new_device, rng.integers(1, 1000, count), 0)
        columns = {
            "payment_id": 1000 * self._account_ids[0] + np.arange(count),
            "account_id": account_ids,
            "paid_at": _convert_to_datetimes(times),
            "amount": np.round(rng.lognormal(3.5 + self._wealth[user_indices] + 0.7 * is_fraud, 0.6), 2),
            "channel": pa.array(_CHANNELS).take(rng.integers(len(_CHANNELS), size=count)),
            "device": pc.binary_join_element_wise("device", pa.array(device_numbers).cast(pa.string()), "-"),
            "is_fraud": is_fraud.astype(np.int8),
        }
        return pa.table(columns).take(np.argsort(times, kind="stable"))

    def _generate_loans(self) -> pa.Table:
        rng = self._rng
        count = self._user_count
        default_logits = (
            -4.2 - 0.7 * self._wealth + 0.5 * self._credit_demand + 2.6 * self._impulsiveness + 2.6 * self._delinquency
        )
        bureau_risk = -0.7 * self._wealth + rng.normal(0, 0.5, count)
        return pa.table(
            {
                "loan_id": pc.binary_join_element_wise("synthetic", pa.array(self._account_ids).cast(pa.string()), "-"),
                "account_id": self._account_ids,
                "applied_at": _convert_to_datetimes(365 * _SECONDS_PER_DAY + self._sample_times(count) // 2),
                "income": np.round(2500 * np.exp(0.3 * self._wealth + rng.normal(0, 0.2, count))),
                "bureau_score": np.round(650 - 60 * bureau_risk),
                "bureau_inquiries": rng.poisson(np.exp(0.3 * self._credit_demand)),
                "current_score": np.round(1 / (1 + np.exp(1.7 - 0.7 * bureau_risk)), 4),
                "gender": pa.array(["female", "male"]).take(rng.integers(2, size=count)),
                "default": (rng.random(count) < 1 / (1 + np.exp(-default_logits))).astype(np.int8),
            }
        )
