"""Compiled versions of the primitives, and the choice among them. They know nothing of layouts or ranks."""
