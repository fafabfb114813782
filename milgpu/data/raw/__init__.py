"""Bags from raw things: molecules and images."""
