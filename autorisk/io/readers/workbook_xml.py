"""Properties of a workbook that calamine does not report, which are read from the XML in its zip archive."""

import posixpath
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

_WORKBOOK_PART = "xl/workbook.xml"
# In the XML of an .xlsx worksheet: a cell with an error other than #N/A, or with a formula that has no cached result.
_FORMULA_ERROR_XML = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?:[^>/]* t="e"[^>/]*>(?:<f[^>]*(?:/>|>[^<]*</f>))?<v>(#(?!N/A)[^<]*)'
    rb'|(?![^>]* t="str")[^>/]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>)'
)
_FORMULA_RESULT_XML = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>/]*><f[^>]*(?:/>|>[^<]*</f>)<v>([^<]*)')


class FailedFormula(NamedTuple):
    """A cell whose formula has no usable result. The indices are zero-based."""

    row_index: int
    column_index: int
    error_code: str  # Such as "#DIV/0!", or empty if the formula has no cached result.


def find_failed_formulas(path: Path, title: str) -> list[FailedFormula]:
    """Find the formulas of an .xlsx worksheet that have no value, which calamine would read as empty or as 0."""
    worksheet_xml = _read_worksheet_xml(path, title)
    cells = _FORMULA_ERROR_XML.findall(worksheet_xml)
    if _has_workbook_flag(path, "fullCalcOnLoad"):
        # A library that does not evaluate formulas, such as XlsxWriter, sets this flag and stores 0 for each result.
        results_by_column = defaultdict(list)
        for letters, row_number, result in _FORMULA_RESULT_XML.findall(worksheet_xml):
            results_by_column[letters].append((row_number, result))
        for letters, results in results_by_column.items():
            if all(result == b"0" for _, result in results):
                cells += [(letters, row_number, b"") for row_number, _ in results]
    return [
        FailedFormula(int(row_number) - 1, _parse_column_letters(letters), error_code.decode())
        for letters, row_number, error_code in cells
    ]


def uses_1904_dates(path: Path) -> bool:
    """Return whether the serial numbers of an .xlsx workbook count days from 1904 instead of 1900."""
    return _has_workbook_flag(path, "date1904")


def has_merged_ods_rows(path: Path) -> bool:
    """Return whether an OpenDocument workbook has a cell that spans several rows."""
    return bool(re.search(rb'number-rows-spanned="(?!1")', _read_part(path, "content.xml")))


def _has_workbook_flag(path: Path, attribute: str) -> bool:
    return bool(re.search(rf'\b{attribute}="(?:1|true)"'.encode(), _read_part(path, _WORKBOOK_PART)))


def _read_part(path: Path, name: str) -> bytes:
    """Return a file of the workbook's archive, or no bytes if the workbook's format has no such file."""
    if not zipfile.is_zipfile(path):
        return b""
    with zipfile.ZipFile(path) as archive:
        return archive.read(name) if name in archive.namelist() else b""


def _read_worksheet_xml(path: Path, title: str) -> bytes:
    """Return the XML of a worksheet, or no bytes if the workbook is not in the Office Open XML format."""
    workbook_xml = _read_part(path, _WORKBOOK_PART)
    if not workbook_xml:
        return b""
    elements = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
    [attributes] = [element.attrib for element in elements if element.get("name") == title]
    [relationship_id] = [value for key, value in attributes.items() if key.endswith("}id")]
    relationships = ElementTree.fromstring(_read_part(path, "xl/_rels/workbook.xml.rels"))
    [target] = [element.attrib["Target"] for element in relationships if element.get("Id") == relationship_id]
    return _read_part(path, posixpath.join("/xl", target).removeprefix("/"))


def _parse_column_letters(letters: bytes) -> int:
    """Convert a column in A1 notation to a zero-based index: A is 0, and AA is 26."""
    column_number = 0
    for letter in letters:
        column_number = 26 * column_number + letter - ord("A") + 1
    return column_number - 1
