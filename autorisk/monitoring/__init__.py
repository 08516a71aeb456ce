"""Monthly drift tests and outcome back-tests of a saved scorer."""
