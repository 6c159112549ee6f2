"""Faster ways to do what the plain model and the plain step do. They act from outside."""
