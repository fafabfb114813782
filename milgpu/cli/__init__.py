"""What the commands share. Only this package and the commands know Hydra."""
