"""Conversion of event sequences to model inputs: tiling, collation, and features computed without gradients."""
