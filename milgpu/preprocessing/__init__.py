"""What is learned from the training bags before any learner sees them: scaling, gaps and covariates."""
