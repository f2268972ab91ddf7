"""Where two experts all but tie, 16-bit rounding may choose either, and which it is changes with the batch."""

import torch
from torch.overrides import TorchFunctionMode

# Of the spread of a token's scores. bfloat16 keeps 8 bits, so this is under three units of its last place.
_NEAR = 0.01


class Routing(TorchFunctionMode):
    """Finds the near ties of one forward pass, as (router, position). At those in `turned`, the runner-up wins."""

    def __init__(self, turned=()):
        super().__init__()
        self.near_ties, self._turned, self._router = [], turned, -1

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        # GLM's router first selects all of its groups.
        if function is not torch.topk or result[1].shape[-1] == arguments[0].shape[-1]:
            return result
        self._router += 1
        scores, count = arguments[0], result[1].shape[-1]
        ranked, order = scores.sort(descending=True)
        lowest = ranked.nan_to_num(neginf=torch.inf).amin(1)  # experts of groups that were not selected have -inf
        near = ranked[:, count - 1] - ranked[:, count] < _NEAR * (ranked[:, 0] - lowest)
        self.near_ties += [(self._router, position) for position in near.nonzero().flatten().tolist()]
        for position in (position for router, position in self._turned if router == self._router):
            order[position, count - 1] = order[position, count]
        return torch.return_types.topk((scores.gather(1, order[:, :count]), order[:, :count]))


def error_with_ties_settled(actual, reference_pass, first_position):
    """`actual` less the reference. A near tie goes the other way only if that explains most of its token's error."""
    with Routing() as routing:
        error, turned = actual - reference_pass(), []
    for tie in (tie for tie in routing.near_ties if tie[1] >= first_position):
        with Routing([*turned, tie]):
            other = actual - reference_pass()
        row = tie[1] - first_position
        if other[row].norm() < error[row].norm() / 2 and other.norm() < error.norm():
            error, turned = other, [*turned, tie]
    return error
