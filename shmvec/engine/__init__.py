"""The one engine under every front, and the only code that touches processes."""
