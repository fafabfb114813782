"""The file formats of `milgpu.read`.

Each has a function that takes a `Path` and the `Options` of `milgpu.read`, and returns a `Dataset`.

A format that holds a plain table also has `source(path, options)`, which returns the table as a `Source`, before any
column has a role, and `OPTIONS`, which names the options that say how it is written.
"""
