"""Small tables and configs for the tests of the data package."""

import numpy as np
import pandas as pd

from autorisk.config import load_config
from tests.fixtures.builders import make_source_config


def make_user_table(*rows, columns=("kind", "time", "loaded")):
    """Return rows of the user "u". A row may omit its last columns."""
    return pd.DataFrame([dict(zip(columns, row, strict=False), user="u") for row in rows])


def make_samples_config(columns, **sample_keys):
    """Return a config whose sample table has `columns` and one user for each row. Its source is never read."""
    table = pd.DataFrame(columns)
    samples = {"path": table.assign(user=np.arange(len(table))), "user": "user", **sample_keys}
    return load_config(make_source_config("events.csv", time="time") | {"samples": samples})
