"""Inference of a config from the first rows of the input tables: `autorisk init`."""
