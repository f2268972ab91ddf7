"""The normaliser: it learns what a chat template takes, and reshapes any conversation to suit."""
