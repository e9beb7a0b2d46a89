"""Triton functions. Each kernel's module gets a copy of those that it calls, and imports none."""
