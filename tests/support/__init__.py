"""What the tests share: ranks, servers and a small training job."""
