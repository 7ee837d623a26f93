"""Ways to take a result out of a session."""
