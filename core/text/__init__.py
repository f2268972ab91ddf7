"""Text to tokens and back, without transformers, whose import takes many seconds."""
