"""The fitted specification of which aggregates are computed, and its stored format."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

MAX_EVENT_TYPES_PER_SOURCE = 24


class AmountBreakdown(NamedTuple):
    """How one amount is summarized by the values of one category."""

    value_count: int  # The number of top values that get columns.
    is_detailed: bool  # If false, only the mean and the sum are computed.


class EventType(NamedTuple):
    """One value of a source's `event_type_field`."""

    source: str
    field: str
    value: str


@dataclass
class CategoryPlan:
    """The aggregates of one category or text field.

    Attributes:
        name: The field's name.
        is_text: Whether an event can have any number of tokens.
        tokens: The top tokens, most frequent first.
        value_names: The display name of each token. A private value is named after its token.
        ordinal_levels: For an ordinal category, the number in each value, such as 30 for `late_30`.
        amount_breakdowns: The breakdown of each amount field by this category.
        counts_repeated_tokens: Whether a text's share counts every occurrence of a token, so that it can exceed 1.
        groups_items: Whether several items of one snapshot typically share a value, as apps share a category.
    """

    name: str
    is_text: bool
    tokens: list[int] = field(default_factory=list)
    value_names: list[str] = field(default_factory=list)
    ordinal_levels: list[float | None] | None = None
    amount_breakdowns: dict[str, AmountBreakdown] = field(default_factory=dict)
    counts_repeated_tokens: bool = False
    groups_items: bool = False

    def to_state(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "is_text": self.is_text,
            "tokens": self.tokens,
            "value_names": self.value_names,
            "ordinal_levels": self.ordinal_levels,
            "amount_breakdowns": {
                name: {"value_count": breakdown.value_count, "is_detailed": breakdown.is_detailed}
                for name, breakdown in self.amount_breakdowns.items()
            },
            "counts_repeated_tokens": self.counts_repeated_tokens,
            "groups_items": self.groups_items,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            name=state["name"],
            is_text=state["is_text"],
            tokens=state["tokens"],
            value_names=state["value_names"],
            ordinal_levels=state["ordinal_levels"],
            amount_breakdowns={
                name: AmountBreakdown(breakdown["value_count"], breakdown["is_detailed"])
                for name, breakdown in state["amount_breakdowns"].items()
            },
            counts_repeated_tokens=state["counts_repeated_tokens"],
            groups_items=state["groups_items"],
        )


@dataclass
class SourcePlan:
    """The aggregates of one source.

    Attributes:
        name: The source's name.
        activity_field: The field that counts and gaps are attributed to: the time column, if there is one.
        has_time: Whether events have timestamps.
        is_ordered: Whether the order of events is meaningful.
        has_time_of_day: Whether timestamps are finer than dates.
        has_simultaneous_events: Whether many events share a timestamp, as the items of one order do.
        window_days: The lengths of the look-back windows, ascending.
        median_gap_days: The median time between consecutive events of a history.
        recent_window_days: The window that holds about a third of the events.
        amount_fields: The numeric and time fields.
        constant_amount_fields: Amounts that rarely change within a history, such as a credit limit.
        signed_amount_fields: Amounts with negative values.
        ratio_pairs: Pairs of (numerator, denominator) amount fields.
        categories: The plans of the category and text fields.
        event_type_field: The category that best describes the type of an event, if any.
        includes_as_of: Whether an event at exactly the cutoff is visible, and has columns of its own.
        date_window_days: For each time field of a snapshot or static source, the windows that its dates are counted in.
        item_field: The field that identifies an item across snapshots, if consecutive snapshots are compared.
    """

    name: str
    activity_field: str
    has_time: bool
    is_ordered: bool
    has_time_of_day: bool
    has_simultaneous_events: bool
    window_days: list[float]
    median_gap_days: float
    recent_window_days: float
    amount_fields: list[str]
    constant_amount_fields: list[str]
    signed_amount_fields: list[str]
    ratio_pairs: list[tuple[str, str]]
    categories: list[CategoryPlan]
    event_type_field: str | None
    includes_as_of: bool
    date_window_days: dict[str, list[float]]
    item_field: str | None

    def to_state(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "activity_field": self.activity_field,
            "has_time": self.has_time,
            "is_ordered": self.is_ordered,
            "has_time_of_day": self.has_time_of_day,
            "has_simultaneous_events": self.has_simultaneous_events,
            "window_days": self.window_days,
            "median_gap_days": self.median_gap_days,
            "recent_window_days": self.recent_window_days,
            "amount_fields": self.amount_fields,
            "constant_amount_fields": self.constant_amount_fields,
            "signed_amount_fields": self.signed_amount_fields,
            "ratio_pairs": [list(pair) for pair in self.ratio_pairs],
            "categories": [category.to_state() for category in self.categories],
            "event_type_field": self.event_type_field,
            "includes_as_of": self.includes_as_of,
            "date_window_days": self.date_window_days,
            "item_field": self.item_field,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            name=state["name"],
            activity_field=state["activity_field"],
            has_time=state["has_time"],
            is_ordered=state["is_ordered"],
            has_time_of_day=state["has_time_of_day"],
            has_simultaneous_events=state["has_simultaneous_events"],
            window_days=state["window_days"],
            median_gap_days=state["median_gap_days"],
            recent_window_days=state["recent_window_days"],
            amount_fields=state["amount_fields"],
            constant_amount_fields=state["constant_amount_fields"],
            signed_amount_fields=state["signed_amount_fields"],
            ratio_pairs=[(numerator, denominator) for numerator, denominator in state["ratio_pairs"]],
            categories=[CategoryPlan.from_state(category) for category in state["categories"]],
            event_type_field=state["event_type_field"],
            includes_as_of=state["includes_as_of"],
            date_window_days=state["date_window_days"],
            item_field=state["item_field"],
        )


@dataclass
class AggregatePlan:
    """The aggregates of all sources.

    Attributes:
        sources: The plan of each source, sorted by name.
        transition_window_days: The maximum gap between the two events of a transition.
        transitions: Pairs of indices into `list_event_types()`, where the second type often follows the first.
    """

    sources: list[SourcePlan]
    transition_window_days: float = 0.0
    transitions: list[tuple[int, int]] = field(default_factory=list)

    def list_event_types(self) -> list[EventType]:
        """Return the event types of all sources that are ordered by time."""
        return [
            EventType(source_name, category.name, value_name)
            for source_name, category in self._list_event_type_categories()
            for value_name in category.value_names[:MAX_EVENT_TYPES_PER_SOURCE]
        ]

    def get_event_type_tokens(self) -> dict[str, tuple[str, list[int]]]:
        """Map each source's name to its event type field and tokens, in the order of `list_event_types()`."""
        return {
            source_name: (category.name, category.tokens[:MAX_EVENT_TYPES_PER_SOURCE])
            for source_name, category in self._list_event_type_categories()
        }

    def _list_event_type_categories(self) -> list[tuple[str, CategoryPlan]]:
        return [
            (source.name, category)
            for source in self.sources
            if source.has_time and source.is_ordered
            for category in source.categories
            if category.name == source.event_type_field
        ]

    def to_state(self) -> dict[str, Any]:
        """Return the plan's entry in aggregates.json."""
        return {
            "sources": [source.to_state() for source in self.sources],
            "transition_window_days": self.transition_window_days,
            "transitions": [list(pair) for pair in self.transitions],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `to_state`."""
        return cls(
            sources=[SourcePlan.from_state(source) for source in state["sources"]],
            transition_window_days=state["transition_window_days"],
            transitions=[(from_type, to_type) for from_type, to_type in state["transitions"]],
        )
