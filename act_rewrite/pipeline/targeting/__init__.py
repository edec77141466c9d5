"""`--target`: rewrite for the runtime that a model will run on, and take the verdict there."""
