"""What any numerical program needs: errors, the device, processes, compiling, limits, files and progress."""

VERSION = "0.2.0"
