"""Speculative decoding: the drafters, and the rounds that verify their tokens."""
