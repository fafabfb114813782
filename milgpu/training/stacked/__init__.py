"""Training many small networks as one. Each learns what its own `Trainer` would teach it, and keeps its state there."""
