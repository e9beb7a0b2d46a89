"""What shows accel's work: reports, checks against eager, saved scripts and the doctor."""
