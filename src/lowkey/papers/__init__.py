"""The papers' experiments: `lowkey reproduce` and `lowkey observe`."""
