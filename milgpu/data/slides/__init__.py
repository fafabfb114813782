"""A folder with one feature file for each slide, and the tables of labels and splits that go with it."""
