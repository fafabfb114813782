"""Mathematics that knows no bags: kernels, the batched SVM solver and batched L-BFGS."""
