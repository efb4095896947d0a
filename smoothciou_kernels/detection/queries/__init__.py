"""The set loss of the DETR family, on plain tensors. `SetCriterion` and every adapter call `set_loss`.

A step has four parts. `objects` joins the batch's labels. `matcher` gives each query its object, or -1, in all layers
at once. `terms` and `distributions` score those pairs, with one value for each layer. `set_loss` divides and weights
all values as one vector. `families` is the one table of what differs between the criteria that we stand in for.

On a GPU nothing has a shape that depends on the data: `kernels` computes the costs, `linear_assignment`'s kernel
solves them, and the terms run over all queries with a mask. So nothing is scattered, and the host waits only once, at
the end, for a flag that tells of a bad label or prediction. A CPU pays for each row, so there the terms take only the
matched queries.
"""
