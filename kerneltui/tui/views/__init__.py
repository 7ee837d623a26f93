"""What the screens say: pure functions from records to lines."""
