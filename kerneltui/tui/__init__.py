"""The terminal app."""

import os

os.environ.setdefault("TEXTUAL_FPS", "120")  # a key press waits for two frames, and an idle screen draws none
