"""Tables with one instance to a row. A `Source` gives the cells; `reader.py` makes bags of them."""
