"""Bags, data sets, targets, metrics, folds and parameters: what every other part builds on."""
