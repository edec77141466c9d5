"""The reports. Each only reads a Result, and treats every name from a model as untrusted text."""
