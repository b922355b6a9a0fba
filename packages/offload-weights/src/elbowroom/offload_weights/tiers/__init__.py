"""Where streamed weights wait, and how their bytes reach a device. Nothing here decides what moves."""
