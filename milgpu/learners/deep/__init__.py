"""Learners around the networks of `milgpu.nn`. They stream their bags, a micro-batch at a time."""
