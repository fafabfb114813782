"""Metrics, folds, search and cross-validation, at the level of bags and of instances."""
