import pytest

import autorisk
from tests.reporting.pages import PHONE_WIDTH_PIXELS, open_page, read_table

pytestmark = pytest.mark.integration


def write_page(loan_portfolio, directory, samples, target="bad", **replaced_sources):
    sources = loan_portfolio.sources | replaced_sources
    autorisk.monitor(
        loan_portfolio.run, directory, sources=sources, samples=samples, target=target, method="aggregates"
    )
    return directory / "monitor.html"


def read_first_finding(page):
    return " ".join(page.locator(".finding").first.inner_text().split())


def test_page_opens_with_feed_fault_on_phone(browser, loan_portfolio, tmp_path):
    money = loan_portfolio.sources["money"]
    in_cents = money.assign(amount=money.amount.mask(money.time >= "2024-09-01", money.amount * 100))
    path = write_page(loan_portfolio, tmp_path, loan_portfolio.new_loans, money=in_cents)
    with open_page(browser, path, PHONE_WIDTH_PIXELS) as page:
        finding = read_first_finding(page)
        assert finding.startswith("alert money.amount is outside its development range")
        for expected in ("Since 2024-09", "Ongoing in 2024-10", "of 7 characteristics", "Fix the feed."):
            assert expected in finding
        box = page.locator(".finding").first.bounding_box()
        assert box["x"] + box["width"] <= PHONE_WIDTH_PIXELS
        assert box["y"] + box["height"] <= 800
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PIXELS
        assert f"model {loan_portfolio.run.fingerprint}" in page.inner_text("header")
        assert all(page.locator(".chart .axis").all_text_contents())


def test_page_marks_calibration_on_outcome(browser, loan_portfolio, tmp_path):
    loans = loan_portfolio.new_loans
    month = loans.as_of.dt.month
    loans = loans.assign(loss=(loans.loss + 100 * (month == 9)).mask(month == 10))
    with open_page(browser, write_page(loan_portfolio, tmp_path, loans, "loss")) as page:
        finding = read_first_finding(page)
        outcome_rows = read_table(page, "#outcomes", "Mean outcome")
        score_row = read_table(page, "#months", "Characteristic")[1]
        assert "immature" in page.locator("#outcomes tbody tr").last.inner_text()
    assert "miscalibrated" in finding
    assert "Ongoing in 2024-09, the latest month that can be tested" in finding
    assert [row[3].startswith("alert") for row in outcome_rows] == [False, False, True, False]
    assert not any("alert" in cell for cell in score_row)


def test_page_gives_recalibration_offset(browser, loan_portfolio, tmp_path):
    loans = loan_portfolio.new_loans
    oversampled = loans[(loans.bad == 1) | (loans.user % 3 == 0)]
    with open_page(browser, write_page(loan_portfolio, tmp_path, oversampled)) as page:
        advice = " ".join(page.locator(".finding", has_text="miscalibrated").inner_text().split())
    assert "Recalibrate." in advice
    assert "The gap in 2024-10 is +" in advice
