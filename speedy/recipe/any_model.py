# ---- The recipe ends above. This fits its loop to any other model or optimizer -------------------

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from speedy.recipe.data import Data
from speedy.recipe.loop import RecipeLoop
from speedy.recipe.settings import Hyp


def _having(net: nn.Module, method: str) -> list[Any]:
    """The modules with this method, however deep in a model of yours they are wrapped."""
    return [module for module in net.modules() if hasattr(module, method)]


class Loop(RecipeLoop):
    """`net` may be ours, hold ours, or have none of it. `make_optimizer(net)` replaces ours."""

    def __init__(
        self, net: nn.Module, data: Data, h: Hyp, dtype: torch.dtype, make_optimizer: Any = None
    ) -> None:
        if _having(net, "initialize_parameters"):  # lazy layers take their shapes from a first pass
            blank = torch.zeros_like(data.train_images[:2], dtype=torch.float32)
            net.to(blank.device).eval()(blank)
        self.make_optimizer = make_optimizer
        super().__init__(net, data, h, dtype)

    def _new_optimizers(self, fused: bool) -> list[Any]:
        if not self.make_optimizer:
            return super()._new_optimizers(fused)
        made = self.make_optimizer(self.net)  # one optimizer, or several
        return [made] if hasattr(made, "step") else list(made)

    def _make_optimizers(self, fused: bool) -> None:
        super()._make_optimizers(fused)
        for group in self.groups:
            if group.get("name") == "stem.bias":  # released programs ask for it by this name alone
                group.setdefault("settles", True)

    def _whiten(self) -> None:
        for stem in _having(self.net, "fit_whitening"):
            stem.fit_whitening(self.data.train_images, self.scale, self.h)

    def _let_bias_learn(self, learns: bool) -> None:
        for stem in _having(self.net, "fit_whitening"):
            stem.bias_learns = learns

    def _normalise_rows(self) -> None:
        for model in _having(self.net, "normalise_rows"):
            model.normalise_rows()
