"""Models behind one interface, and what their replies cost."""
