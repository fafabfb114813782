"""The one trainer of the deep learners: feeding unpadded bags to a network, and the loop over epochs."""
