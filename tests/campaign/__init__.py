"""The fault campaign: `python -m tests.campaign --help`. docs/campaign.md gives the method."""
