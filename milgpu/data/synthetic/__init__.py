"""Generated bags: the bag processes of Doran and Ray (AAAI 2014), and bags drawn from labelled instances."""
