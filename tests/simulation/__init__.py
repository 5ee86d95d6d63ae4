"""The real protocol code on simulated ranks, stores and clocks. docs/reliability.md describes it."""
