import numpy as np
import pytest
from scipy.special import expit

from autorisk.downstream.linear_probe import HeadFitter

WIDTH = 200
HIDDEN_SIZE = 40
LABEL_COUNT = 200
FOLD_INDICES = np.arange(LABEL_COUNT) % 4


def make_problem(risk_is_forecast, output_count):
    """Return a fitter, all embeddings, and their risk: one of the forecasts, or independent of the hidden state."""
    rng = np.random.default_rng(0)
    embeddings = rng.normal(3, 1, (3000, WIDTH))
    forecast_projection = rng.normal(size=(HIDDEN_SIZE, 100))
    if risk_is_forecast:
        risk = embeddings[:, :HIDDEN_SIZE] @ forecast_projection[:, 7]
    else:
        risk = embeddings[:, HIDDEN_SIZE:].sum(axis=1)
    risk = 2 * (risk - risk.mean()) / risk.std()
    if output_count == 1:
        y = 50 * (risk + rng.normal(0, 2, len(risk)))
    else:
        y = (rng.random(len(risk)) < expit(risk)).astype(int)
    fitter = HeadFitter(
        embeddings[:LABEL_COUNT],
        y[:LABEL_COUNT],
        np.ones(LABEL_COUNT),
        output_count,
        np.eye(WIDTH, HIDDEN_SIZE),
        forecast_projection,
    )
    return fitter, embeddings, risk


@pytest.mark.parametrize("output_count", [1, 2])
def test_head_fitter_finds_informative_forecast(output_count):
    fitter, embeddings, risk = make_problem(True, output_count)
    mask = np.ones(LABEL_COUNT, bool)
    embedding_logits = fitter.fit_on_embeddings(mask).compute_logits(embeddings)[:, -1]
    forecast_logits = fitter.fit_on_forecasts(mask).compute_logits(embeddings)[:, -1]
    assert np.corrcoef(embedding_logits, risk)[0, 1] < 0.7
    assert np.corrcoef(forecast_logits, risk)[0, 1] > 0.9
    assert fitter.estimate_forecast_weight(FOLD_INDICES) > 0.7


@pytest.mark.parametrize("output_count", [1, 2])
def test_head_fitter_downweights_uninformative_forecasts(output_count):
    fitter, _, _ = make_problem(False, output_count)
    assert fitter.estimate_forecast_weight(FOLD_INDICES) < 0.2
