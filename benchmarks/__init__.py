"""Side-by-side measurements of lowkey and its peers."""
