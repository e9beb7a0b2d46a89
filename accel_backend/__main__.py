"""`python -m accel_backend` is the `accel` command."""

from accel_backend.cli import main

raise SystemExit(main())
