"""From a machine, a model and settings to a plan: who holds what, and how much memory that takes."""
