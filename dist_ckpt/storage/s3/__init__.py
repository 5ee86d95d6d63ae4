"""S3 and its look-alikes."""
