"""What this machine has, read without touching CUDA."""
