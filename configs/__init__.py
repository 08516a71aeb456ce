"""Runnable recipes, as YAML files beside this one."""
