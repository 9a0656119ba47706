"""Experiments: a scenario repeated over a grid, with rank tests and figures."""
