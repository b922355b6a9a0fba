"""Forward and backward in micro-batches that fit in memory."""
