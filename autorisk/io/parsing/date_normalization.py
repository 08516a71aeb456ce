"""Rewriting of datetime strings to numeric form: compact dates, month names and time zone abbreviations."""

import pyarrow as pa
import pyarrow.compute as pc

from autorisk.io.parsing.arrays import has_match, replace_patterns

# English, German, French, Spanish, Portuguese, Italian, Dutch and Indonesian. `%b` parses the first name of each line.
MONTH_NAMES = [
    "jan january januar jän jänner janv janvier ene enero janeiro gen gennaio januari",
    "feb february februar fév févr février fevr fevrier febrero fev fevereiro febbraio februari",
    "mar march mär märz mrz maerz mars marzo março mrt maart maret",
    "apr april avr avril abr abril aprile",
    "may mai mayo maio mag maggio mei",
    "jun june juni juin junio junho giu giugno",
    "jul july juli juil juill juillet julio julho lug luglio",
    "aug august août aout ago agosto augustus agu agt agustus",
    "sep sept september septembre septiembre set setembro settembre",
    "oct october okt oktober octobre octubre out outubro ott ottobre",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre decembre dic diciembre dezembro dicembre des desember",
]
# CST, IST and BST are omitted because each denotes several time zones.
_UTC_OFFSET_HOURS = {
    **{"pst": -8, "pdt": -7, "mst": -7, "mdt": -6, "cdt": -5, "est": -5, "edt": -4, "brt": -3},
    **{"wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2, "eest": 3, "msk": 3},
    **{"wat": 1, "sast": 2, "eat": 3, "wib": 7, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
}
_COMPACT_FORMAT_REPLACEMENTS = [
    (r"^(\d{4})(\d\d)(\d\d)[t ]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4})(\d\d)(\d\d)[t ]?(\d\d)(\d\d)$", r"\1-\2-\3 \4:\5"),
    (r"^(\d{4})(\d\d)(\d\d)($|[t ])", r"\1-\2-\3\4"),
    (r"^(\d{4})年(\d\d?)月(\d\d?)日 ?(\d)", r"\1-\2-\3 \4"),
    (r"^(\d{4})年(\d\d?)月(\d\d?)日$", r"\1-\2-\3"),
    (r" (\d\d)(\d\d)(\d\d)($| )", r" \1:\2:\3\4"),
    (r"^(\d+[-/.]\d+[-/.]\d+) (\d\d)(\d\d)$", r"\1 \2:\3"),
]
_WEEKDAY_PREFIX_PATTERN = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "


def normalize_datetime_strings(strings: pa.Array) -> pa.Array:
    """Lowercase `strings`, rewrite compact dates and month names as year-month-day, and zone names as offsets."""
    strings = replace_patterns(pc.utf8_lower(strings), _COMPACT_FORMAT_REPLACEMENTS)
    if not has_match(strings, r"\pL{3}"):
        return strings
    # Each replacement scans all strings, so only the names that occur get one.
    tokens = set(pc.unique(pc.list_flatten(pc.split_pattern_regex(strings, r"\PL+"))).to_pylist())
    replacements = [(_WEEKDAY_PREFIX_PATTERN, "")]
    for month, names in enumerate(MONTH_NAMES, 1):
        name_pattern = "|".join(tokens.intersection(names.split()))
        if name_pattern:
            day_first_pattern = rf"^(\d\d?)\.?[-/ ]?(?:de )?(?:{name_pattern})[-/ .,]*(?:de )?(\d{{4}})"
            month_first_pattern = rf"^(?:{name_pattern})\.? (\d\d?),? (\d{{4}})"
            replacements += [(pattern, rf"\2-{month}-\1") for pattern in (day_first_pattern, month_first_pattern)]
    replacements += [(f" {zone}$", f" {hours:+}") for zone, hours in _UTC_OFFSET_HOURS.items() if zone in tokens]
    return replace_patterns(strings, replacements)


def translate_month_names(strings: pa.Array) -> pa.Array:
    """Replace month names in any supported language with the English abbreviation that `%b` parses."""
    replacements = [(rf"(?i)(^|\PL)(?:{names.replace(' ', '|')})($|\PL)", rf"\1{names[:3]}\2") for names in MONTH_NAMES]
    return replace_patterns(strings, replacements)
