"""Learners that reduce the problem to one for a scikit-learn classifier of single rows."""
