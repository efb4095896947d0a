"""The text of `--help`. It is apart from the commands so that it can be shown without importing torch."""

_LOSS = """\
  kind=smooth_ciou     the box loss: one that `smoothciou kinds` lists; a composed name, such as
                       wise_inner_mpdiou or 0.7*ciou+0.3*nwd; or my_module:my_iou
  <setting>=           one of the kind's settings; two numbers, as in lambda_dist=5,2, move from the first epoch
                       to the last. If Ultralytics has the name too, write kind_scale= or yolo_scale=
  contrast_below=      use the kind only on images whose contrast is below this, such as 0.15,
  otherwise=ciou       and this kind on the rest; otherwise_<setting>= is a setting for it alone
  assign_with=ciou     the kind by which the assigner ranks anchors; assign_<setting>= is a setting for it
  assign_top_k=        with assign_alpha= and assign_beta=, the assigner's numbers; by default the model's own
  match_with=giou      for RT-DETR, the kind in the matcher's cost; match_<setting>= is a setting for it
  class_loss=bce       or focal or varifocal, with class_gamma= and class_alpha=
  backend=auto         or triton, native or reference
  scope=auto           or criterion, to replace the whole criterion, or box, to replace only its box term"""

# Each command is a module of this package, with main(arguments).
COMMANDS = {
    "train": f"""\
usage: smoothciou train model=yolo11n.pt data=night.yaml [epochs=160 kind=smooth_ciou ...]
       smoothciou train model=runs/detect/train/weights/last.pt resume

Trains a YOLO or RT-DETR model with the fused loss. Every argument of `yolo train` works, and these:

{_LOSS}""",
    "compare": """\
usage: smoothciou compare model=yolo11n.pt data=night.yaml epochs=30 [loss=... loss=...] [key=value ...]

Trains each loss with the same seeds, and writes <project>/report.md. Run it again to resume, or to add losses or seeds.

  model=, data=      as in `yolo train`; a detect, segment, pose or OBB model
  loss=              one for each arm, the baseline first (default: loss=ciou loss=smooth_ciou)
                       loss=stock                         Ultralytics untouched
                       loss=siou                          a kind
                       loss=nwd,constant=20               with its settings
                       "loss=lambda_dist=(5,2)"           a schedule, here for the default kind, smooth_ciou
                       loss=ciou,box=10                   with training arguments of its own
                       loss=my_module:my_iou              your own kind
                       loss=nwd,name=ours                 with a name for the report; renaming does not retrain
                       loss=nwd,sweep_constant=8/12/20    one arm for each value
  seeds=3            runs for each arm; a study may have up to 100 arms and 1,000 seeds
  project=study      the folder
  metric=box         the AP that gets the verdict, the slices and the curves: box, mask or keypoint
  split=val          the images that are scored: val or test
  import=my_modules  modules with your own layers and kinds, joined by commas
  backend=, scope=   as in `smoothciou train`, for every loss
  conf=, iou=, max_det=, agnostic_nms=      for the scoring

Any other argument of `yolo train` goes to every run, such as imgsz=, batch=, device=, classes= or single_cls.
These are refused: seed=, resume, cfg=, save=False, time= and batch=-1.""",
    "bench": f"""\
usage: smoothciou bench
       smoothciou bench model=yolo11n.pt data=night.yaml [batch=16 imgsz=640 device=0 steps=96 ...]

Times real training steps with Ultralytics' criterion and with ours, in turns. Nothing is saved. Pass the arguments
that you train with, but leave out those about the run itself, such as project= and resume.

Without data=, it uses made-up low-contrast scenes and needs no network. It then also times the loss against eager
PyTorch, and ends with a block to paste into a report. Without Ultralytics, it times only the loss.

  steps=               how many steps of each to time: 96 on a GPU and 12 on a CPU, rounded up to whole turns
{_LOSS}""",
    "check": """\
usage: smoothciou check [--json] [--no-speed]

Compares each backend on each device with a float64 reference, and times it beside eager PyTorch.

  --json       print everything as JSON, for a bug report
  --no-speed   leave out the timing""",
    "info": """\
usage: smoothciou info

Prints the versions, the GPUs, and which backends can run on each device and why the others cannot.""",
    "kinds": """\
usage: smoothciou kinds

Lists the box losses, each with its settings and their defaults.""",
}
USAGE = """\
usage: smoothciou [task] <command> [key=value ...]

  train     train a YOLO model with any of the losses, or resume a run
  compare   train several losses over several seeds, and report which is better
  bench     time training steps, with Ultralytics' loss and with ours
  kinds     list the losses and their settings
  check     test and time each backend on this machine
  info      list the versions, GPUs and backends

As for `yolo`, the task (detect, segment, pose or obb) may be left out.
`smoothciou <command> --help` lists a command's arguments, and `smoothciou --version` gives the version."""
