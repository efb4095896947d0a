from ..yolo.conftest import _isolated, arguments, log, uses  # noqa: F401  (fixtures)
