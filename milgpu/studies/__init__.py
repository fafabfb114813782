"""The papers' experiments.

`bag_vs_instance`, `sample_complexity` and `sil_vs_mi` are the studies. Each has `run(folder, ...)`, which resumes from
the finished cells in the folder. `cells` runs the cells of a study, and writes its report.
"""
