"""The lowkey command."""
