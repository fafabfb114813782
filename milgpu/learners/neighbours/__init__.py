"""Learners that go by distances to the training data."""
