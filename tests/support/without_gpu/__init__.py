"""Tracing, compiling and running GPU code on a CPU."""
