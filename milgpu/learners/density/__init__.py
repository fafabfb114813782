"""Learners that model where instances or bags lie: Diverse Density, and two-level distributions."""
