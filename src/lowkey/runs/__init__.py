"""A run's folder, and the classifier in it."""
