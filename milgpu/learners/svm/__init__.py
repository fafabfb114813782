"""Kernel machines on the batched SVM solver."""
