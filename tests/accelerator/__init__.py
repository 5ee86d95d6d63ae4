"""A simulated accelerator, "sim", on which the library's own device code runs. docs/gpu.md says what it proves."""
