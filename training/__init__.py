"""Training runs: placing them, watching them, and recovering them."""
