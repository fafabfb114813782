"""How fits are scheduled: jobs, and how they become batches."""
