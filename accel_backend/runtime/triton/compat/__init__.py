"""All that accel needs of Triton's private interface, for Triton 3.6 to 3.8."""
