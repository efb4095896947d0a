"""The trainer that installs our criterion, and the files of its run."""
