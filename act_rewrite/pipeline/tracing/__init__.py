"""`--trace`: say who is to blame. It has runs of its own, and never changes the verdict."""
