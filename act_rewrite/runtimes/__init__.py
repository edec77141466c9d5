"""Runtimes behind one small protocol. They hang, crash and print, so each lives in a process of its own."""
