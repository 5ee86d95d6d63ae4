"""The one DCP writer and the one DCP reader, with their planners."""
