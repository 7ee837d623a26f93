"""What `kerneltui doctor` checks. `machine` reads the facts and `rules` judges them."""
