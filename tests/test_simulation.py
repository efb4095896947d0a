import json
from pathlib import Path

from bench import simulation
from smoothciou_kernels import kinds

RESULTS = Path(simulation.__file__).with_name("results")


def test_every_kind_without_a_unit_is_simulated_and_stalls_only_where_its_pull_dies(tmp_path):
    simulation.main(["--points", "8", "--device", "cpu", "--out", str(tmp_path)])
    written = json.loads((tmp_path / "simulation.json").read_text())
    errors = {name: result["final_error"] for name, result in written["results"].items()}
    assert written["cases"] == 8 * 343 and (tmp_path / "simulation.png").stat().st_size
    assert errors.keys() == kinds.KINDS.keys() - {"nwd", "mpdiou"} | {"smooth_ciou, enclosing"}
    assert errors["iou"] > 2 and max(errors["ciou"], errors["smooth_ciou, enclosing"]) < 0.01
    # Without overlap alpha_iou has no pull either, and piou_v2 repels from afar.
    assert {name for name, error in errors.items() if not error <= errors["iou"]} == {"alpha_iou", "piou_v2"}


def test_nothing_is_written_unless_asked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(simulation, "LOSSES", {"diou": {"kind": "diou"}})
    committed = {path: path.stat().st_mtime_ns for path in RESULTS.iterdir()}
    simulation.main(["--points", "1", "--device", "cpu"])
    assert "diou" in capsys.readouterr().out and not list(tmp_path.iterdir())
    assert committed == {path: path.stat().st_mtime_ns for path in RESULTS.iterdir()}
