"""The `scorer` section of the config: which inputs a scorer may use, and how."""

import re
from typing import Literal

from pydantic import Field

from autorisk.config.durations import Duration
from autorisk.config.types import StringList
from autorisk.options import Options


class ScorerConfig(Options):
    """Restrictions on the scorer. In a pattern, `*` matches any text and every other character matches itself."""

    exclude: StringList = Field([], description="patterns of the aggregates and features that the scorer must not use")
    monotone: dict[str, Literal["increasing", "decreasing"]] = Field(
        {}, description="by pattern of aggregates and features: the direction of the risk as their values rise"
    )
    windows: list[Duration] | None = Field(
        None, min_length=1, description="the time windows of the aggregates, such as `[7d, 30d]`; by default inferred"
    )


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches all of `name`. Unlike in `fnmatch`, the brackets of `[late]` are literal."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.DOTALL) is not None
