"""Where streamed weights are stored, and how their bytes reach a device. Nothing here decides what moves."""
