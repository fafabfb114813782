"""Public data sets by name, downloaded on first use and checked."""
