"""Several models in one run, with one verdict."""
