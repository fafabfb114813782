"""The learners of rules and boxes."""
