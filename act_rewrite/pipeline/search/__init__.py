"""`--auto`: measure the forms on the model and device at hand, and keep those that earn their place."""
