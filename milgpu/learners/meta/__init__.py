"""Wrappers around a learner: a search over its parameters, and a refitted threshold."""
