"""The config sections that describe tables: files, joins, sources and their fields."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from autorisk.config.columns import expand_column_names, normalize_column_name
from autorisk.config.durations import Duration
from autorisk.config.paths import validate_path
from autorisk.config.types import EncodingName, ExtractPattern, MatchValues, StringList, TimeColumn, TimezoneName
from autorisk.options import Options
lazy from autorisk.utils.personal_data import is_person_column


class QueryCache(dict[Any, Any]):
    """Database query results of one loaded config. Shallow copies of the config share it; it is pickled empty."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return QueryCache, ()


class FileConfig(Options):
    """The location of a table, and the options for decoding it into rows."""

    path: Annotated[Any, AfterValidator(validate_path)] = Field(
        description="a file, glob or directory, also on `s3://` or `gs://`, or a database URL; from Python also a "
        "pandas, polars or Arrow table"
    )
    table: str | None = Field(None, description="the table of a database, sheet of a workbook or file of a zip")
    query: str | None = Field(None, description="SQL to run on the database, instead of `table`")
    encoding: EncodingName = Field(
        "utf-8", description="the encoding of text files, such as `gb18030` or `windows-1252`. It is never inferred"
    )
    quoted: bool = Field(True, description='`false` if `"` is a literal character in a CSV or TSV file')
    header: StringList = Field([], description="the names of all columns, for a file without a header")
    file_pattern: str | None = Field(None, description="extracts columns from each file's path: `{customer}_*.csv`")

    _query_cache: QueryCache = PrivateAttr(default_factory=QueryCache)

    @property
    def query_cache(self) -> QueryCache:
        """The results fetched so far, so that all reads in one command see the same rows in the same order."""
        return self._query_cache

    @property
    def location(self) -> tuple[Any, ...]:
        """A key that is equal for two configs of the same table. An in-memory table is compared by identity."""
        path_key = self.path if isinstance(self.path, str) else id(self.path)
        return path_key, self.table, self.query

    @model_validator(mode="after")
    def _validate_table_or_query(self) -> Self:
        if self.table and self.query:
            raise ValueError("give `table` or `query`, not both")
        return self


class JoinConfig(FileConfig):
    """A lookup table, with one row for each key."""

    key: str = Field(description="the join column, which both tables have")
    public: bool = Field(
        False, description="`true` if a source's lookup has no personal data: the model then stores it"
    )


class TableConfig(FileConfig):
    """The settings that sources and samples share."""

    user: str = Field(description="the column of user ids, or `filename`")
    time_format: str | None = Field(
        None, description="a `strptime` pattern, `epoch_s` (or `_ms`, `_us`, `_ns`), `spreadsheet` or `counter`"
    )
    timezone: TimezoneName | None = Field(
        None, description="the time zone of timestamps without an offset, such as `Europe/Prague`"
    )
    decimal: Literal[".", ","] | None = Field(None, description="the decimal mark, if all values are ambiguous")
    where: dict[str, StringList] = Field(
        {}, description="`{column: [values]}`: keep the rows that match in each column"
    )
    skip: dict[str, MatchValues] = Field(
        {},
        description='`{column: [values]}`: drop and count the rows that match in any column. `""` is a missing value',
    )
    join: JoinConfig | None = Field(
        None, description="a lookup table: `{path, key}`, with its own `table`, `encoding` and so on"
    )


class FieldSpec(Options):
    """One field of a source. Extra keys are settings of the field plugin that `kind` names."""

    model_config = ConfigDict(extra="allow")

    kind: str = Field(description="`category`, `amount`, `text`, `time` or a plugin")
    column: str = Field(description="the column to read; by default, the field's name. `a.b` is the key `b` inside `a`")
    extract: ExtractPattern | None = Field(
        None, description="a regular expression (RE2). The value is its one capturing group, or missing without a match"
    )
    token_list: bool | None = Field(None, description="whether a list in a text or category belongs to one event")
    plus: str | None = Field(None, description="for an amount: a column to add, such as negative debits")
    minus: str | None = Field(None, description="for an amount: a column to subtract, such as debits")
    negative_if: dict[str, MatchValues] = Field({}, description="for an amount: `{column: [values]}` that mark a debit")

    @property
    def pretrained(self) -> Any:
        """The `pretrained` setting of a text field, or None."""
        return (self.model_extra or {}).get("pretrained") if self.kind == "text" else None

    @property
    def columns(self) -> list[str]:
        """The columns that the field's value is computed from."""
        return [name for name in (self.column, self.plus, self.minus, *self.negative_if) if name]


class SourceConfig(TableConfig):
    """A table of events."""

    fields: dict[str, FieldSpec] = Field(min_length=1, description="`name: kind`, or `name: {kind, column, ...}`")
    time: TimeColumn | None = Field(
        None, description="when the event happened: a column, or `[date, clock]`. Without it, events are in row order"
    )
    known_at: TimeColumn | None = Field(None, description="when the row became available to you. Needs `time`")
    include_as_of: bool = Field(
        False, description="`true` makes an event at exactly `as_of` visible, such as the transaction that is scored"
    )
    snapshot: bool = Field(
        False, description="`true` if each row of lists, or else all rows of one time, replace the previous ones"
    )
    ordered: bool = Field(True, description="`false` for a set, such as installed apps")
    newest_first: bool | None = Field(
        None, description="whether rows with equal times are in reverse order. By default it is inferred in training"
    )
    static: bool = Field(
        False, description="`true` asserts that the rows of a source without `time` were known before every cut-off"
    )
    lookback: Duration | None = Field(None, description="the maximum age of the events of a sample. Needs `time`")
    unique: StringList = Field(
        [], description="drops duplicates: of a user's rows that are equal in these columns, the first known is kept"
    )

    @property
    def columns(self) -> list[str]:
        """Every column that the source may read: the configured names, and those that they may be derived from."""
        key_columns = [self.user, self.time, self.known_at, self.join.key if self.join else None]
        field_columns = [name for spec in self.fields.values() for name in spec.columns]
        names = [*key_columns, *field_columns, *self.unique, *self.where, *self.skip]
        return expand_column_names([name for name in names if name])

    @field_validator("fields", mode="before")
    @classmethod
    def _expand_shorthand(cls, fields: Any) -> Any:
        """Expand `name: kind` to a mapping, and default each `column` to the field's name."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: {"column": name, **(spec if isinstance(spec, dict) else {"kind": spec})}
            for name, spec in fields.items()
        }

    @model_validator(mode="after")
    def _validate_time_settings(self) -> Self:
        for key in ("known_at", "include_as_of", "lookback", "newest_first"):
            if getattr(self, key) and not self.time:
                raise ValueError(f"`{key}` needs `time`; add it")
        if self.static and self.time:
            raise ValueError("`static` is for a source without `time`; remove one of them")
        return self

    @model_validator(mode="after")
    def _validate_public_join(self) -> Self:
        if self.join and self.join.public:
            is_user_key = normalize_column_name(self.join.key) == normalize_column_name(self.user)
            if is_user_key or is_person_column(self.join.key):
                raise ValueError(f"`join.public`: the key {self.join.key!r} identifies people; remove `public`")
        return self
