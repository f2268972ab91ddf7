"""The front ends: command line, terminal interface and HTTP server."""
