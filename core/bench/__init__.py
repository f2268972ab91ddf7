"""Speeds, each beside the limit that the hardware sets in the same run."""
