"""Reason codes: attribute a score to features and event fields, and describe the largest effects."""
