"""Model files and checkpoints. Nothing here knows a learner."""
