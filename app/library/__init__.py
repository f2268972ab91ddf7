"""The models on this machine: listing, downloading and deleting them."""
