"""Recipes: YAML with positions, checked against models, resolved into plans."""
