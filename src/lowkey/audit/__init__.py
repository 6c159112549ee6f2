"""What held-out predictions say about a model and its labels."""
