"""The trainer classes and the training loop. Start reading at `loop.py`."""
