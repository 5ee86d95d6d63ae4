"""Moving state between ranks and storage: plans, staging, DCP's planners, writer and reader, and agreement."""
