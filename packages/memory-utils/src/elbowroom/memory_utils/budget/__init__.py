"""A limit on memory that raises, where the kernel would kill."""
