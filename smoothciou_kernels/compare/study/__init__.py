"""Plans and trains a study. A study has several arms (losses), and each arm has one run for each seed."""
