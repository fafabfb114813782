"""Learners with a linear instance scorer."""
