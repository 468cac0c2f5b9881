"""The processes between a caller and its workers on Linux and macOS: see keeper.py."""
