"""Sequence encoders over packed tiles."""
