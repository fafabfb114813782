"""Several networks of one shape as one network, whose weights have a leading model axis.

Its input is the bags of the first model, then those of the second, and so on. Pooling and losses treat each bag by
itself anyway, so an architecture's code runs as it is. Only the linear layers and dropout must know whose rows are
whose, and a `Layout` tells them.
"""
