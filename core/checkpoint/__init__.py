"""Finding a model's files, in a folder or on the hub, and checking them before a launch."""
