"""What is on storage. docs/format.md is the specification."""
