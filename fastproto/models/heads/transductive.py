"""Heads that need no training and read an episode's queries together, so that each helps to classify the others.

On a CPU and without gradients, an episode of up to 1,024 shots and queries runs in one C++ kernel. All else runs in
batched PyTorch, where gradients go through every step of each head but TIM.
"""

from torch import Tensor

from fastproto.models.heads import ranges
from fastproto.models.heads.base import Head
from fastproto.ops.layers.bd_cspn import bd_cspn
from fastproto.ops.layers.episode import Transform
from fastproto.ops.layers.laplacian_shot import laplacian_shot
from fastproto.ops.layers.pt_map import pt_map
from fastproto.ops.layers.tim import tim


class _TransductiveHead(Head):
    takes_leading_dimensions = True

    def __init__(self, scale: float, normalize: bool, centre: bool) -> None:
        super().__init__()
        self.scale = ranges.positive("scale", scale)
        self.normalize = ranges.switch("normalize", normalize)
        self.centre = ranges.switch("centre", centre)


class BDCSPNHead(_TransductiveHead):
    """BD-CSPN (Liu et al., 2020, "Prototype Rectification for Few-Shot Learning").

    Each query joins the class whose mean is nearest by cosine. A prototype is the mean of a class's shots and queries,
    weighted by exp(sharpness · cosine), and a logit is scale times the cosine with it.

    Args:
        shift: whether the queries are moved so that their mean is the shots', before they join classes.
        normalize: whether all vectors are first scaled to unit length.
        centre: whether the mean of the episode's vectors is then subtracted, and `normalize` applied again. It
            helps where the classes have about as many queries each, and does much harm where one has most.
    """

    transductive = True

    def __init__(
        self,
        *,
        scale: float = 10.0,
        sharpness: float = 1.0,
        shift: bool = False,
        normalize: bool = True,
        centre: bool = False,
    ) -> None:
        super().__init__(scale, normalize, centre)
        self.sharpness = ranges.at_least("sharpness", sharpness, 0)
        self.shift = ranges.switch("shift", shift)

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        settings = self.scale, self.sharpness, self.shift
        return bd_cspn(support, query, support_mask, Transform(self.normalize, self.centre), *settings)


class LaplacianShotHead(_TransductiveHead):
    """LaplacianShot (Ziko et al., 2020, "Laplacian Regularized Few-Shot Learning").

    A logit starts as −scale times the squared distance to the prototype of `BDCSPNHead`, whose arguments it shares.
    Each step adds to that the probabilities of the query's nearest queries.

    Args:
        neighbours: how many those are, besides the query itself.
        weight: multiplies their probabilities.
    """

    transductive = True

    def __init__(
        self,
        *,
        steps: int = 10,
        neighbours: int = 3,
        weight: float = 0.7,
        scale: float = 4.0,
        sharpness: float = 1.0,
        shift: bool = False,
        normalize: bool = True,
        centre: bool = False,
    ) -> None:
        super().__init__(scale, normalize, centre)
        self.steps = ranges.count("steps", steps)
        self.neighbours = ranges.count("neighbours", neighbours)
        self.weight = ranges.at_least("weight", weight, 0)
        self.sharpness = ranges.at_least("sharpness", sharpness, 0)
        self.shift = ranges.switch("shift", shift)

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        settings = self.scale, self.sharpness, self.shift, self.steps, self.neighbours, self.weight
        return laplacian_shot(support, query, support_mask, Transform(self.normalize, self.centre), *settings)


class PTMAPHead(_TransductiveHead):
    """PT-MAP (Hu et al., 2021, "Leveraging the Feature Distribution in Transfer-based Few-Shot Learning").

    Each step shares the queries evenly among the classes, by optimal transport, and moves each prototype towards the
    mean of its shots and its share. So it suits only episodes whose classes have about as many queries each. With
    fewer queries than classes, the shares are left as they fall. The softmax of the logits is the last transport plan.

    Args:
        rate: how much of the way a prototype moves in a step.
        power: every feature is raised to it first, but only in an episode in which none is negative.
        sinkhorn_steps: the most iterations that even out the shares, in each step.
        scale: multiplies the squared distances. It is the paper's λ.
        normalize: as in `BDCSPNHead`.
        centre: likewise.
    """

    transductive = True

    def __init__(
        self,
        *,
        steps: int = 20,
        rate: float = 0.2,
        power: float = 0.5,
        sinkhorn_steps: int = 10,
        scale: float = 10.0,
        normalize: bool = True,
        centre: bool = True,
    ) -> None:
        super().__init__(scale, normalize, centre)
        self.steps = ranges.count("steps", steps)
        self.rate = ranges.positive("rate", rate, 1)
        self.power = ranges.positive("power", power, 1)
        self.sinkhorn_steps = ranges.count("sinkhorn_steps", sinkhorn_steps)

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        transform = Transform(self.normalize, self.centre, self.power)
        return pt_map(support, query, support_mask, transform, self.scale, self.steps, self.rate, self.sinkhorn_steps)


class TIMHead(_TransductiveHead):
    """TIM (Boudiaf et al., 2020, "Transductive Information Maximization for Few-Shot Learning").

    A logit is scale times the cosine with a prototype. The prototypes start as the means, and Adam tunes them on the
    shots' cross-entropy and two entropies of the queries. In training, their moves count as constants.

    Args:
        rate: Adam's learning rate.
        marginal_weight: of the entropy of the queries' mean probabilities, which is raised, so that the classes get
            even shares. It counts as 0 with fewer queries than classes.
        conditional_weight: of the mean entropy of a query's probabilities, which is lowered.
        alpha: above 1, both entropies are Tsallis's of that order, which asks less strictly for even shares. That is
            α-TIM (Veilleux et al., 2021, "Realistic Evaluation of Transductive Few-Shot Learning").
        normalize: as in `BDCSPNHead`.
        centre: likewise.
    """

    transductive = True

    def __init__(
        self,
        *,
        steps: int = 50,
        rate: float = 1e-3,
        marginal_weight: float = 1.0,
        conditional_weight: float = 1.0,
        alpha: float = 1.0,
        scale: float = 10.0,
        normalize: bool = True,
        centre: bool = False,
    ) -> None:
        super().__init__(scale, normalize, centre)
        self.steps = ranges.count("steps", steps)
        self.rate = ranges.positive("rate", rate)
        self.marginal_weight = ranges.at_least("marginal_weight", marginal_weight, 0)
        self.conditional_weight = ranges.at_least("conditional_weight", conditional_weight, 0)
        self.alpha = ranges.at_least("alpha", alpha, 1)

    def forward(self, support: Tensor, query: Tensor, support_mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        settings = self.scale, self.steps, self.rate, self.marginal_weight, self.conditional_weight, self.alpha
        return tim(support, query, support_mask, Transform(self.normalize, self.centre), *settings)
