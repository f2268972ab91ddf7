"""The screen on which cards, a model and settings are chosen."""
