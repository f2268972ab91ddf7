"""A running launch as other programs and the terminal app see it, through a socket."""
