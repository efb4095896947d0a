"""What stands in for Ultralytics' criterion.

`Criterion` (criterion.py) wraps the model's own, so that callbacks read and edit it as before. Each of its one or two
branches is a `Branch`, which puts our modules (terms.py) into that branch, and shares the settings (live.py).

How much of a branch is ours is its `Route` (route.py): the box term, the detection losses, or everything. `decide`
reads it from the model's task (tasks/), the settings, the device, Ultralytics' source (source.py) and the user's edits
(edits.py). `confirm` then compares it with stock on a sample batch (verify.py, scene.py). A route is kept until
something that it depends on changes, so an edit takes effect at the next step.

On a fused route, a `Step` (step.py) hands the head's outputs to `detection`, which holds the losses. Only
ultralytics_8_3.py and ultralytics_8_4.py know how a release packs those outputs. RT-DETR has its own branch (detr.py).
"""
