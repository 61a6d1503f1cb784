"""Small MultiFC models with seeded weights, one for each variant of the network."""

from dataclasses import replace

import numpy as np
from PIL import Image

from benchmarks.seeded import make_seeded_model
from mfc_np.multifc import recipes
from tests.support.dense import SMALL_DENSE, TINY_DENSE
from tests.support.helpers import PHOTOS, SMALL, SMALL_VIT, TINY, TINY_VIT

CAT = PHOTOS / "cat.jpg"
VARIANTS = {
    "default": (TINY, SMALL),
    "refined": (TINY, replace(SMALL, refine=True)),
    "paper": (TINY, replace(recipes.PAPER.settings, fc_a=8)),
    "narrow paper": (TINY, replace(recipes.PAPER_NARROW.settings, fc6=16, fc7=8, fc_a=8)),
    "one expert": (TINY, replace(SMALL, experts=1)),
    "other shapes": (TINY, replace(SMALL, shapes=[(3, 6), (6, 3), (6, 6)])),
    "one pass": (TINY_VIT, SMALL_VIT),
    "dense": (TINY_DENSE, SMALL_DENSE),
}


def make_model(variant, xp=np, **settings):
    """A model of three classes that searches two levels, unless `settings` say otherwise."""
    backbone, defaults = VARIANTS[variant]
    return make_seeded_model(backbone, replace(defaults, **{"levels": 2} | settings), xp, 3)


def make_noise_image(size, seed=0):
    """A Pillow image of `size` (width, height) with random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))
