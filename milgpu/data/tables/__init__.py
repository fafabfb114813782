"""Tables with one instance to a row. A `Source` gives a data frame; `reader.py` makes bags of it."""
