"""Plain typed data, and the fold from events to a tree. No I/O."""
