"""Fit and save the models that learn from labels: base estimators, stacks, fine-tuned networks and explainers."""
