import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import autorisk
from autorisk.config.samples import TargetConfig
from autorisk.estimators.intervals import Lift, format_signed
from autorisk.evaluation.estimates import Estimate
from autorisk.evaluation.results import SplitType
from autorisk.evaluation.verdict import Outcome
from autorisk.reporting import embedding_plot
from autorisk.reporting.evaluation_report import render_report, write_evaluation_report
from autorisk.reporting.report_data import describe_target, summarize_pretraining
from tests.fixtures.evaluations import make_evaluation, make_random_vectors, make_target_result
from tests.reporting.pages import PHONE_WIDTH_PIXELS, expand_details, open_page, read_page_text, read_table

MARKUP_NAME = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'><a href=\"x\">&lt;{{7*7}}$b</a>"
LONG_NAME = "a_class_name_without_a_single_place_to_break_it_" * 3
A4_TEXT_WIDTH_PIXELS = 695


@pytest.fixture(scope="module")
def edge_case_report(tmp_path_factory):
    """A report on a binary, a multiclass and a numeric target, with markup and very long words as names."""
    vectors = make_random_vectors(400)
    targets = [
        make_target_result(vectors, MARKUP_NAME, ["no", MARKUP_NAME], user_text=MARKUP_NAME),
        make_target_result(
            vectors, "region", [LONG_NAME, *map(str, range(5))], user_text=LONG_NAME, sample_indices=np.arange(50, 400)
        ),
        make_target_result(vectors, "spend", []),
    ]
    path = tmp_path_factory.mktemp("report") / "report.html"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(embedding_plot, "project_to_3d", lambda vectors: vectors[:, :3].astype(float))
        write_evaluation_report(make_evaluation(vectors, targets, MARKUP_NAME), path)
    return path


@pytest.fixture(scope="module")
def report_data(edge_case_report):
    return json.loads(edge_case_report.with_suffix(".json").read_text("utf-8"))


@pytest.mark.integration
def test_evaluate_writes_consistent_metrics(browser, synthetic_config_path, synthetic_run, tmp_path, without_umap):
    # The card describes the saved scorers, which other tests may have added to the shared run.
    run_directory = shutil.copytree(synthetic_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("scorers"))
    evaluation = autorisk.evaluate(run_directory)
    [target] = evaluation.targets
    best = evaluation.metrics[-1]
    with open_page(browser, run_directory / "report.html") as page:
        assert page.inner_text(".sentence") == target.verdict.replace("`", "")
        assert page.locator(".sentence").evaluate("line => line.getBoundingClientRect().bottom + scrollY") < 450
        assert "synthetic" in page.inner_text(".synthetic")
        assert "Out of time" in page.inner_text("header")
        assert f"{best['auc']:.3f}" in page.locator("header dd").nth(1).inner_text()
        assert page.inner_text(".methods .highlighted b >> nth=0") == f"{best['auc']:.3f}"
        assert f"Challenger: {best['ks']:.3f}" in read_page_text(page)
        assert f"Gini {best['gini']:.3f}" in page.inner_text("header")
        assert "Bad: column default is" in page.inner_text(".definition")
    card = (run_directory / "model" / "card.md").read_text("utf-8")
    assert f"auc: {round(best['auc'], 3)}\n" in card
    assert f"ks: {round(best['ks'], 3)}\n" in card

    loan_ids = pd.read_csv(synthetic_config_path.parent / "loans.csv", dtype=str)["loan_id"]
    for filename in ("report.html", "report.json"):
        content = (run_directory / filename).read_text("utf-8")
        assert not any(loan_id in content for loan_id in loan_ids)


def test_render_report_reproduces_page_from_json(edge_case_report, report_data, tmp_path):
    render_report(report_data, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_bytes() == edge_case_report.read_bytes()


def format_estimate(estimate, format_spec, scale=1):
    value, low, high = (estimate[key] for key in ("value", "low", "high"))
    if format_spec.startswith("+"):
        return "{} {} to {}".format(
            *format_signed(scale * value, scale * low, scale * high, decimals=int(format_spec[2]))
        )
    interval = "" if low is None else f" {scale * low:{format_spec}} to {scale * high:{format_spec}}"
    return f"{scale * value:{format_spec}}{interval}"


@pytest.mark.integration
def test_policy_tables_match_json(browser, edge_case_report, report_data):
    policies = report_data["targets"][0]["policy_analysis"]["policies"]
    with open_page(browser, edge_case_report) as page:
        rate_rows = read_table(page, "#target-1", "Bads per 1,000")
        swap_rows = read_table(page, "#target-1", "Swapped each way")
        loss_rows = read_table(page, "#target-1", "Expected loss")
    for policy, rate_row, swap_row, loss_row in zip(policies, rate_rows, swap_rows, loss_rows, strict=True):
        swaps = policy["swaps"]
        losses = [policy["old_loss"], policy["new_loss"]]
        assert rate_row == [
            f"{swaps['old_bad_rate']:.2%}",
            f"{swaps['new_bad_rate']:.2%}",
            format_estimate(policy["bad_rate_change"], "+.1f", scale=1000),
            f"{policy['old_cutoff_points']:.1f} your score at {policy['baseline_cutoff']:.0f}",
            f"{policy['new_cutoff_points']:.1f}",
        ]
        assert swap_row == [
            f"{swaps['swapped_share']:.1%}",
            str(swaps["swapped_in_rows"]),
            f"{swaps['swapped_in_bad_rate']:.1%}",
            str(swaps["swapped_out_rows"]),
            f"{swaps['swapped_out_bad_rate']:.1%}",
        ]
        assert loss_row == [
            *(f"{loss['exposure']:,.0f}" for loss in losses),
            *(f"{loss['expected']:,.0f} {loss['expected_rate']:.2%}" for loss in losses),
            *(f"{loss['observed']:,.0f} {loss['observed_rate']:.2%}" for loss in losses),
        ]


@pytest.mark.integration
@pytest.mark.parametrize("target_index", [0, 1, 2])
def test_lift_tables_match_json(browser, edge_case_report, report_data, target_index):
    target = report_data["targets"][target_index]
    with open_page(browser, edge_case_report) as page:
        method_rows = read_table(page, f"#target-{target_index + 1}", "Description")
        ablation_rows = read_table(page, f"#target-{target_index + 1}", "Source and field")
    for method, row in zip(target["methods"].values(), method_rows, strict=True):
        lift = method["lifts"].get(target["metric"])
        assert row[:2] == [f"{method['metrics'][target['metric']]:.3f}", format_estimate(lift, "+.3f") if lift else "–"]
    expected_gains = [format_estimate(ablation["gain"], "+.3f") for ablation in target["ablations"]]
    assert [row[0] for row in ablation_rows] == expected_gains


@pytest.mark.integration
def test_group_tables_match_json(browser, edge_case_report, report_data):
    groups = report_data["targets"][0]["groups"]
    with open_page(browser, edge_case_report) as page:
        approval_rows = read_table(page, "#groups", "Approval ratio")
        accuracy_rows = read_table(page, "#groups", "Observed")
    for group, approval_row, accuracy_row in zip(groups, approval_rows, accuracy_rows, strict=True):
        models = [group["reference"], group["selected"]]
        assert approval_row == [
            str(group["row_count"]),
            *(format_estimate(model["approval_rate"], ".1%") for model in models),
            *(format_estimate(model["approval_ratio"], ".2f") for model in models),
        ]
        assert accuracy_row == [
            f"{group['row_count']} {group['positive_count']} bads",
            *(format_estimate(model["primary_metric"], ".3f") for model in models),
            f"{group['reference_mean_prediction']:.1%}",
            f"{group['mean_prediction']:.1%}",
            format_estimate(group["observed_mean"], ".1%"),
        ]


@pytest.mark.integration
def test_report_escapes_user_text(browser, edge_case_report):
    with open_page(browser, edge_case_report) as page:
        assert page.title().startswith(MARKUP_NAME)
        for selector in ("header", "#scope", "#target-1 h2", "#groups", "#drift", "#vectors", "#analogies"):
            assert MARKUP_NAME in page.inner_text(selector)
        assert f"Class {MARKUP_NAME}" in page.locator("#vectors .legend li").all_text_contents()[1]
        assert page.evaluate("window.ran") is None
        assert page.locator("main img, main a[href=x]").count() == 0


@pytest.mark.integration
def test_report_wording_matches_evaluation_type(browser, edge_case_report):
    with open_page(browser, edge_case_report) as page:
        assert "out of time" not in read_page_text(page).lower()
        regression_text = page.inner_text("#target-3")
        assert "R²" in regression_text
        assert not re.search("AUC|[Bb]ad rate", regression_text)


def test_report_header_lists_warnings(tmp_path, without_umap):
    vectors = make_random_vectors(500)
    target = make_target_result(vectors)

    def render_header(**overrides):
        write_evaluation_report(make_evaluation(vectors, [target], **overrides), tmp_path / "report.html")
        return (tmp_path / "report.html").read_text("utf-8").split("<header")[1].split("</header>")[0]

    risk = target.predictions.selected[:, 1]
    risk *= target.predictions.y.mean() / risk.mean()
    for group in target.groups:
        group.selected.approval_ratio = Estimate(0.81)
    assert "warnings" not in render_header(drift=[])

    risk /= 2
    target.groups[0].selected.approval_ratio = Estimate(0.79)
    pattern = r"warnings.*champion predicts.*challenger predicts.*too low"
    pattern += r".*below 0.8 for\s+region: north\..*sample</a> in sms.amount\."
    assert re.search(pattern, render_header(), re.DOTALL)


@pytest.mark.integration
def test_report_shows_each_outcome(browser, tmp_path, without_umap):
    vectors = make_random_vectors(200)
    target = make_target_result(vectors)
    target.method(target.shipped).lifts["auc"] = Lift(-0.0013, -0.0024, -0.0003)
    targets = [replace(target, outcome=outcome) for outcome in Outcome]
    write_evaluation_report(make_evaluation(vectors, targets), tmp_path / "report.html")
    with open_page(browser, tmp_path / "report.html") as page:
        badges = page.locator(".outcome .badge").all_text_contents()
        assert badges == ["Uplift", "No significant uplift", "Worse", "Too few labels", "No verdict"]
        assert "−0.0024 to −0.0003" in page.inner_text("header")
        expand_details(page)
        text = " ".join(page.locator("section").all_inner_texts())
    assert text.count("As there is no verdict") == 2
    assert not re.search(r"(?i)judged|today's|new model|\bvectors\b|memorising", text)


@pytest.mark.integration
def test_calibration_shows_both_models(browser, edge_case_report, report_data):
    calibration = report_data["targets"][0]["rankings"][0]["calibration"]
    with open_page(browser, edge_case_report) as page:
        card = page.locator("#target-1 .card", has=page.locator("h4", has_text="Calibration"))
        assert card.locator(".series.points").count() == 2
        for role, method in [("champion", "baseline"), ("challenger", "everything")]:
            assert f"The {role} predicts {calibration[method]['predicted']:.1%}" in card.inner_text()
        assert all(page.locator(".chart .axis").all_text_contents())


@pytest.mark.parametrize(
    ("epochs", "stopped_by_time", "rank", "expected"),
    [
        (None, None, 3, ["a hit"]),
        (0.2, False, 11, ["undertrained", "a miss"]),
        (1.0, True, 10, ["time limit", "a hit"]),
    ],
)
def test_report_states_training_limits_and_analogy_result(
    report_data, tmp_path, epochs, stopped_by_time, rank, expected
):
    summary = {"steps": 9, "events_seen": 9, "train_seconds": 1, "validation_loss": 1, "curve": []}
    pretraining = summarize_pretraining(summary | {"epochs": epochs, "stopped_by_time": stopped_by_time})
    [analogy] = report_data["analogies"]
    analogies = [analogy | {"example": analogy["example"] | {"rank": rank}}]
    render_report(report_data | {"pretraining": pretraining, "analogies": analogies}, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert [text for text in ("undertrained", "time limit", "a hit", "a miss") if text in page] == expected


def test_describe_target_states_bad_definition_and_window():
    target = TargetConfig(
        name="y", source="bank", aggregate="sum", field="amount", where={"type": ["salary"]}, at_most=0, horizon="3mo"
    )
    assert describe_target(target, ["0", "1"]) == {
        "definition": "the sum of amount in bank where type is salary is at most 0",
        "outcome_window": "3mo from the observation date",
    }


@pytest.mark.integration
def test_plot_responds_to_input(browser, edge_case_report):
    with open_page(browser, edge_case_report) as page:
        plot = page.locator(".embedding-plot svg").first
        plot.hover()
        box = plot.bounding_box()
        initial_image = plot.screenshot()
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2 + 150, box["y"] + box["height"] / 2, steps=3)
        page.mouse.up()
        assert plot.screenshot() != initial_image

        plane = page.locator(".plane").nth(1)
        initial_path = plane.get_attribute("d")
        page.locator(".embedding-plot input").nth(1).check()
        assert plane.get_attribute("d") != initial_path
        [selected_class] = page.select_option("#target-2 select", index=1)
        assert f"class {selected_class}" in page.inner_text("#target-2 .view:visible")


@pytest.mark.integration
def test_phone_layout_scrolls_tables(browser, edge_case_report):
    with open_page(browser, edge_case_report, width=PHONE_WIDTH_PIXELS) as page:
        expand_details(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PIXELS
        table = page.locator(".policies .table")
        table.locator(".scroll-hint").wait_for(state="visible")
        table.locator(".scroll-container").evaluate("table => table.scrollLeft = 10000")
        first_box = table.locator("tbody th").first.bounding_box()
        last_box = table.locator("tbody td:last-child").first.bounding_box()
        assert 0 <= first_box["x"] < 20
        assert first_box["x"] + first_box["width"] <= last_box["x"]
        assert last_box["x"] + last_box["width"] <= PHONE_WIDTH_PIXELS


@pytest.mark.integration
def test_print_layout_fits_a4_with_readable_font(browser, edge_case_report):
    with open_page(browser, edge_case_report, width=PHONE_WIDTH_PIXELS) as page:
        expand_details(page)
        page.emulate_media(media="print")
        page.set_viewport_size({"width": A4_TEXT_WIDTH_PIXELS, "height": 1000})
        elements = page.locator("main *:visible")
        right_edges = elements.evaluate_all("all => all.map(element => element.getBoundingClientRect().right)")
        font_sizes = elements.evaluate_all("all => all.map(element => parseFloat(getComputedStyle(element).fontSize))")
    assert max(right_edges) <= A4_TEXT_WIDTH_PIXELS + 1
    assert min(font_sizes) > 10


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="reading the PDF requires Poppler")
def test_pdf_content_pagination(browser, edge_case_report, tmp_path):
    pdf_path = tmp_path / "report.pdf"
    with open_page(browser, edge_case_report, width=PHONE_WIDTH_PIXELS) as page:
        page.locator("#vectors").scroll_into_view_if_needed()
        page.pdf(path=pdf_path, format="A4")
    process = subprocess.run(["pdftotext", "-layout", pdf_path, "-"], capture_output=True, check=True)
    page_texts = process.stdout.decode().split("\f")[:-1]
    assert any("Cumulative capture" in " ".join(text.split()) for text in page_texts)  # Collapsed on the screen.
    headings = set(re.findall(r"<h[234]>([\w ,-]+)</h", edge_case_report.read_text("utf-8")))
    lines_above_footer = {[line.strip() for line in text.splitlines() if line.strip()][-2] for text in page_texts}
    assert len(headings) > 10
    assert not headings & lines_above_footer

    page_number = next(number for number, text in enumerate(page_texts, 1) if "That linear model" in text)
    subprocess.run(["pdftoppm", "-f", str(page_number), "-singlefile", pdf_path, tmp_path / "plot"], check=True)
    red, _, blue = np.asarray(Image.open(tmp_path / "plot.ppm"), int).T
    orange_pixel_count = (red - blue > 100).sum()
    assert orange_pixel_count > 1000


@pytest.mark.integration
def test_report_handles_minimal_evaluation(browser, tmp_path, without_umap):
    vectors = make_random_vectors(12)
    y = np.array([0] * 10 + [1] * 2)
    targets = []
    for classes in ("abc", "ab"):
        target = make_target_result(vectors, classes, classes, y=y, is_returning=np.zeros(12, bool), exposure=None)
        targets.append(replace(target, few_shot=[], score_psi=None, ablations=[]))
    summary = {"steps": 0, "events_seen": 0, "train_seconds": 0, "validation_loss": None, "curve": [{"step": 0}]}
    evaluation = make_evaluation(
        vectors,
        targets,
        split=SplitType.CROSS_VALIDATION,
        training_summary=summary,
        as_of=None,
        drift=[],
        analogies=[],
        event_counts=np.zeros(12, int),
    )
    write_evaluation_report(evaluation, tmp_path / "report.html")
    with open_page(browser, tmp_path / "report.html") as page:
        assert 'pip install ".[report]"' in page.inner_text("#vectors")
        assert page.locator("#target-1 .chart:visible").count() == 4
        assert "no months" in read_page_text(page)


def test_report_size_independent_of_row_count(tmp_path, without_umap):
    sizes = []
    for row_count in (2000, 10_000):
        vectors = make_random_vectors(row_count, width=4)
        write_evaluation_report(make_evaluation(vectors, [make_target_result(vectors)]), tmp_path / "report.html")
        sizes.append((tmp_path / "report.html").stat().st_size)
    assert sizes[1] - sizes[0] < 10_000
