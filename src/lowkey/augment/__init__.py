"""From decoded pixels to training batches."""
