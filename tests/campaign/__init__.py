"""The fault campaign: `python -m tests.campaign --help`. docs/reliability.md gives the method."""
