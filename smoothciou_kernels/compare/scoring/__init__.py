"""Scores the finished runs, and decides whether the arms differ.

`evaluation` scores one run and caches that: `detections` predicts, `metrics` and `masks_and_keypoints` give COCO's
figures, and `overview` Ultralytics'. `statistics` and `verdicts` compare the arms over seeds. Only one figure gets a
verdict, because among many some differ by chance.
"""
