"""The settings of a run: their schema, their parsing, and the choice of a recipe."""
