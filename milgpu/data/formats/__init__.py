"""The file formats of `milgpu.read`, one to a module.

Every format's module has:

- `read(path, options)`, which takes a `Path` and the `Options` of `milgpu.read`, and returns a `Dataset`;
- `OPTIONS`, the names of the format-specific options that it accepts.

A format that holds a plain table also has `source(path, options)`, which returns the table as a `Source`, before any
column has a role. `variables` is not a format: it holds the layouts that MATLAB and NumPy files share.
"""

# Each format's module.
FORMATS = {
    "csv": "delimited",
    "xlsx": "xlsx",
    "parquet": "parquet",
    "arff": "arff",
    "c45": "c45",
    "mill": "mill",
    "uci_mi": "uci_mi",
    "mat": "matlab",
    "npz": "npz",
    "anndata": "anndata",
}
