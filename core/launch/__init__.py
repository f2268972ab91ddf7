"""Starting ranks, watching them, and explaining how they failed."""
