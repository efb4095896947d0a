from .sampling import QUICK, quick_sample, sample


class Item:
    def __init__(self, nodeid, is_gpu=True, fixtures=()):
        self.nodeid, self.fixturenames, self.get_closest_marker = (
            nodeid,
            fixtures,
            lambda mark: is_gpu and mark == "gpu",
        )


def test_the_sample_has_every_gpu_function_and_more_cases_of_a_kernel():
    many = [Item(f"a.py::many[{case}]") for case in range(20)]
    kernels = [Item(f"a.py::kernel[{case}]", fixtures=["route"]) for case in range(20)]
    single, on_the_cpu = Item("b.py::many"), Item("b.py::cpu", is_gpu=False)
    items = [*many, *kernels, single, on_the_cpu]
    chosen = sample(items, 3)
    assert set(chosen[:3]) < set(many) and chosen[3:] == [*kernels, single]
    assert sample(items, 3) == chosen


def test_the_quick_sample_has_every_kind_and_two_cases_of_a_listed_function():
    kinds = [
        Item(f"v.py::test_values_and_gradients_match_float64[triton-gpu-{each}]") for each in ("xyxy-iou", "xywh-iou")
    ]
    listed = [Item(f"{QUICK[0]}[{case}]") for case in range(5)]
    assert quick_sample([*kinds, *listed, Item("a.py::other")]) == [kinds[0], listed[0], listed[-1]]
