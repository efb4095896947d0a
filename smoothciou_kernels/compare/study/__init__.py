"""Plans and trains a study. A study has several arms (losses), and each arm has one run for each seed.

`Study` refuses what it can before anything trains, because training takes hours. `descriptions` and `arms` read the
losses, `recipe` the training arguments, and `data` and `models` the files. `runs` trains, and `meter` records how.

The folder outlives the process. So `folders` and `provenance` find and verify the runs in it, `ownership` protects the
user's files there, and `migrations` reads what older releases left.
"""
