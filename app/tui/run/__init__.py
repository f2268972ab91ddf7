"""The screen of a running model."""
