"""The Python API: one function for each command. The package `autorisk` exports them."""
