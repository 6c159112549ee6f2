"""Analyses of any model or its logits."""
