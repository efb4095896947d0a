from .sampling import sample


class Item:
    def __init__(self, nodeid, is_gpu=True, fixtures=()):
        self.nodeid, self.fixturenames, self.get_closest_marker = nodeid, fixtures, lambda _: is_gpu


def test_the_sample_has_every_gpu_function_and_more_cases_of_a_kernel():
    many = [Item(f"a.py::many[{case}]") for case in range(20)]
    kernels = [Item(f"a.py::kernel[{case}]", fixtures=["route"]) for case in range(20)]
    single, on_the_cpu = Item("b.py::many"), Item("b.py::cpu", is_gpu=False)
    items = [*many, *kernels, single, on_the_cpu]
    chosen = sample(items, 3)
    assert set(chosen[:3]) < set(many) and chosen[3:] == [*kernels, single]
    assert sample(items, 3) == chosen
