"""What an expert would write in place of lowkey. Each prints its result as JSON."""
