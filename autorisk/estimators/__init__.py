"""Estimators that fit and predict on matrices, their stacking, and weighted metrics with confidence intervals."""
