"""Load a saved scorer, apply it to samples, and explain its scores. Fitting is in `autorisk.downstream`."""
