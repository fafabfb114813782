"""What a run shows and leaves behind: terminal output, TensorBoard events and files."""
