"""Run the benchmarks of docs/benchmarks.md, and write their tables into that page.

The page defines the parts. `<!-- part: NAME -->` precedes a code block with one command, in which $DATA is the data
directory and $WORK the part's own directory. `<!-- table: NAME 2 -->` precedes the second Markdown table that the
command prints. The output of a finished part is cached until its command changes.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from string import Template

from benchmarks.cache import load_or_compute

_TABLE_LINE = r"(?:\|.*\n)"
_PART_PATTERN = re.compile(r"^<!-- part: (?P<name>\S+) -->\n+```sh\n(?P<command>(?s:.*?))\n```", re.MULTILINE)
_TABLE_PATTERN = re.compile(
    rf"^(?P<marker><!-- table: (?P<name>\S+)(?: (?P<number>\d+))? -->\n)\n?{_TABLE_LINE}*", re.MULTILINE
)


def parse_commands(page: str) -> dict[str, list[str]]:
    """Return the arguments of each part's command, in page order."""
    commands = {
        match["name"]: shlex.split(match["command"].replace("\\\n", " "), comments=True)
        for match in _PART_PATTERN.finditer(page)
    }
    undefined_parts = {match["name"] for match in _TABLE_PATTERN.finditer(page)} - set(commands)
    if undefined_parts:
        raise ValueError(f"the page has a table but no command for {', '.join(sorted(undefined_parts))}")
    return commands


def run_command(command: list[str], data_directory: Path, work_directory: Path) -> str:
    """Run `command` with $DATA and $WORK substituted, echo its output, and return that output."""
    variables = {"DATA": data_directory.absolute(), "WORK": work_directory.absolute()}
    arguments = [sys.executable if word == "python" else Template(word).substitute(variables) for word in command]
    work_directory.mkdir(parents=True, exist_ok=True)
    lines = []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise ValueError(f"the command exited with status {process.returncode}")
    return "".join(lines)


def replace_tables(page: str, part_name: str, output: str) -> str:
    """Return `page` with the tables of one part replaced by those in its `output`."""
    tables = re.findall(f"^{_TABLE_LINE}+", output + "\n", re.MULTILINE)

    def replace_table(match: re.Match) -> str:
        if match["name"] != part_name:
            return match[0]
        number = int(match["number"] or 1)
        if not 1 <= number <= len(tables):
            raise ValueError(f"the page requires table {number}, but the command printed {len(tables)}")
        table = re.sub(r"(?<=[ (])-(?=\d)", "−", tables[number - 1])
        return match["marker"] + table + ("" if match[0].endswith("|\n") else "\n")

    return _TABLE_PATTERN.sub(replace_table, page)


def append_options(page: str, part_name: str, options: str) -> str:
    """Return `page` with `options` appended to one part's command, so that it records how its tables were made."""

    def extend_command(match: re.Match) -> str:
        command, separator, comment = match["command"].partition("  #")
        if match["name"] != part_name or command.rstrip().endswith(options):
            return match[0]
        return match[0].replace(match["command"], f"{command.rstrip()} {options}{separator}{comment}")

    return _PART_PATTERN.sub(extend_command, page)


def main(argv: list[str] | None = None) -> int:
    """Run the selected parts in order. A part that fails keeps its tables, and does not stop the others."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the parent directory of all datasets")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="gets a directory for each part")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs" / "benchmarks.md")
    parser.add_argument("--options", default="", help="appended to each command, as in --options='--seeds 1'")
    parser.add_argument("--clear-cache", action="store_true", help="delete cached results, as after a code change")
    parser.add_argument("--list", action="store_true", help="print the parts and their commands, and run nothing")
    arguments = parser.parse_args(argv)

    def read_page(part_name: str) -> str:
        return append_options(arguments.page.read_text(encoding="utf-8"), part_name, arguments.options)

    part_names = list(parse_commands(arguments.page.read_text(encoding="utf-8")))
    unknown_parts = sorted(set(arguments.parts) - set(part_names))
    if unknown_parts:
        parser.error(f"unknown part {', '.join(unknown_parts)}; expected one of {', '.join(part_names)}")

    errors = []
    for name in arguments.parts or part_names:
        command = parse_commands(read_page(name))[name]
        print(f"{name}: {' '.join(command)}", flush=True)
        if arguments.list:
            continue
        work_directory = arguments.work / name
        if arguments.clear_cache:
            shutil.rmtree(work_directory, ignore_errors=True)
        try:
            run_part = partial(run_command, command, arguments.data, work_directory)
            output = load_or_compute(work_directory, command, run_part)
            # The page is read again, because it may have been edited while the command ran.
            arguments.page.write_text(replace_tables(read_page(name), name, output), encoding="utf-8")
        except ValueError as error:
            errors.append(f"{name} failed: {error}")
    for message in errors:
        print(message, file=sys.stderr)
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
