"""Scheduled stochastic depth in which a dead block costs nothing."""
