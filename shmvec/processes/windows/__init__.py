"""The processes between a caller and its workers on Windows: see keeper.py."""
