"""Makes Ultralytics' trainer use our criterion, and keeps its runs safe.

A `Job` (resume.py) holds all that a run needs, and is checked before any file is written. The trainer (trainer.py)
installs the criterion, and saves each checkpoint in one step (checkpoints.py) with a record of its loss (record.py).
That record is plain data, so the checkpoint opens without this package. A resume refuses another loss, and a folder
with another run's files (ownership.py). migrations.py reads what earlier releases stored.

ddp.py sends the trainer to other processes, tuning.py runs a search's trials, and contrast.py measures the images.
"""
