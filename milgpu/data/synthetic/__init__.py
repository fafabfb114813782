"""Generated bags: the second paper's bag processes, and bags drawn from labelled instances."""
