"""The terminal app."""

import gc
import os

os.environ.setdefault("TEXTUAL_FPS", "120")  # a key press waits for the next frame, and an idle screen draws none
gc.set_threshold(50_000)  # the default has the collector run hundreds of times before the first paint
