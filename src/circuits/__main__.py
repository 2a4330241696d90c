"""Runs the command line as `python -m circuits`."""

from circuits.cli import main

raise SystemExit(main())
