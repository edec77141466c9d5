"""Find the nodes at which a model parts from what it should compute, by cutting its graph."""
