"""What belongs to whole bags, and often comes in tables of its own: labels, patients and given splits."""
