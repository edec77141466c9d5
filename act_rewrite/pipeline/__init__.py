"""The commands, each as a flow from files to a Result: read, find, plan, apply, write, measure, gate."""
