"""Speed, always as a ratio to a peer in the same run. Nothing here needs Hydra."""
