"""What a model says about its mixtures of experts, and back ends follow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertRouting:
    """How a row chooses experts. Its affinities are the softmax of its scores, and weigh them."""

    chosen: int
    renormalizes: bool  # so that a row's weights add up to 1
    scale: float = 1  # of the weights, at the end
    is_sigmoid: bool = False  # instead of the softmax
    # Experts lie in equal groups, and only the best groups' can be chosen.
    groups: int = 1
    chosen_groups: int = 1
    group_score_terms: int = 1  # a group's score is the sum of its best so many experts'
