import numpy as np
import torch

from autorisk.training.output_projection import compute_reliability_shrinkage, compute_residual_projection


def test_reliability_shrinkage_suppresses_uncorrelated_direction():
    torch.manual_seed(0)
    halves = torch.randn(2, 2000, 2, dtype=torch.float64)
    halves[1, :, 0] = halves[0, :, 0]
    reliable_gain, noise_gain = compute_reliability_shrinkage(halves).diag()
    assert reliable_gain > 0.8
    assert noise_gain < 0.25


def test_residual_projection_isolates_network_signal():
    torch.manual_seed(0)
    shared_signal, network_signal = torch.randn(2, 2000, 1, dtype=torch.float64)
    features = torch.cat([shared_signal + 0.5 * network_signal, shared_signal], dim=1)
    residual = (features @ compute_residual_projection(features, 1, [1]))[:, 0]
    assert np.corrcoef(residual, network_signal[:, 0])[0, 1] > 0.85
    assert np.corrcoef(features[:, 0], network_signal[:, 0])[0, 1] < 0.85
