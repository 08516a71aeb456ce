"""`python -m benchmarks`, which runs the benchmarks and writes their tables into the page."""

from pathlib import Path

import pytest

from benchmarks.__main__ import main, parse_commands

SCRIPT = """
import sys
with open(sys.argv[1], "a") as calls:
    calls.write("x")
print("progress\\n| first |\\n|---|\\n| -0.5 |\\n\\n| second |\\n|---|\\n| " + " ".join(sys.argv[2:]) + " |")
"""
PAGE = """<!-- part: broken -->
```sh
python -c "print('| half |'); raise SystemExit(3)"
```
<!-- table: broken -->
| unchanged |

<!-- part: valid -->
```sh
python $DATA/measure.py \\
    $DATA/calls argument  # a minute
```

<!-- table: valid 2 -->
| stale |
|---|

Prose.

<!-- table: valid -->

More prose.

| unmarked |
"""


@pytest.fixture
def run_parts(tmp_path):
    (tmp_path / "measure.py").write_text(SCRIPT)
    page = tmp_path / "page.md"
    page.write_text(PAGE)

    def run_main(*arguments):
        status = main([*arguments, "--data", str(tmp_path), "--work", str(tmp_path / "work"), "--page", str(page)])
        return status, page.read_text(encoding="utf-8"), len((tmp_path / "calls").read_text())

    return run_main


def test_main_replaces_tables_after_failed_part(run_parts):
    status, page, _ = run_parts()
    expected = PAGE.replace("| stale |\n|---|\n", "| second |\n|---|\n| argument |\n")
    assert (status, page) == (1, expected.replace("valid -->\n\n", "valid -->\n| first |\n|---|\n| −0.5 |\n\n"))


def test_main_caches_output_by_command(run_parts):
    first_result = run_parts("valid")
    assert first_result[0] == 0 and run_parts("valid") == first_result
    assert run_parts("valid", "--clear-cache") == (0, first_result[1], 2)
    _, page, call_count = run_parts("valid", "--options=more")
    assert call_count == 3 and "argument more  # a minute" in page and "| argument more |" in page
    assert run_parts("valid") == (0, page, 3)


def test_parse_commands_modules_exist():
    root = Path(__file__).parents[2]
    for command in parse_commands((root / "docs" / "benchmarks.md").read_text(encoding="utf-8")).values():
        module = root / command[command.index("-m") + 1].replace(".", "/")
        assert module.with_suffix(".py").is_file()
