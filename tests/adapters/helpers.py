import io
import pickle

import torch

from bench import eager


def gradients(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained(model), materialize_grads=True)])


def trained(model):
    return [weights for weights in model.parameters() if weights.requires_grad]


def assert_near(found, expected, tolerance):
    """Relative to the largest value."""
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def eager_rows(pred, target, kind, box_format, **settings):
    return eager.row_losses(pred.double().unbind(-1), target.double().unbind(-1), kind, box_format, **settings)


def reopened_without_us(thing):
    class WithoutUs(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("smoothciou"), f"{module}.{name}"
            return super().find_class(module, name)

    return WithoutUs(io.BytesIO(pickle.dumps(thing))).load()


def through_a_file(weights):
    torch.save(weights, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
