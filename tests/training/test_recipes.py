"""Validating a recipe, and configuring it from the data."""

import numpy as np
import pytest

from mfc_np import MfcError, backbones
from mfc_np.multifc import recipes, trainer
from mfc_np.multifc.recipes import SCALES, Recipe
from mfc_np.multifc.scales import training_levels
from mfc_np.multifc.training.auto_config import choose_step_count, configure_recipe
from tests.support.helpers import TINY
from tests.support.training import replace_objects

DINOV2 = backbones.architecture("dinov2")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": "SGD"}, "optimizer must be 'adamw' or 'sgd', got 'SGD'"),
        ({"labels": "Paper"}, "labels must be 'iou' or 'paper' or 'center' or None, got 'Paper'"),
        ({"levels": 2.0}, "levels must be an integer"),
        ({"regress": "no"}, "regress must be True or False"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 5, "epochs": 2}, "epochs=2 and steps=5 exclude each other"),
        ({"shapes": [(3, 6), (3, 6)]}, "shapes must be"),
        ({"shapes": [3, 6]}, "pairs"),
        ({"shapes": [(3, 6), (6, 3)], "experts": 9}, "experts must be 1 or 2"),
        ({"background_rate": 0.5}, "background_rate=0.5 has no effect"),
        ({"passthrough": False, "passthrough_weight": 1}, "passthrough_weight=1 has no effect"),
        ({"transfer_fc": True, "fc6": 64}, "fc6=64 has no effect"),
        ({"transfer_fc": True, "mine_at": 0.5}, "mine_at=0.5 has no effect"),
    ],
)
def test_invalid_recipe_names_its_field(fields, message):
    with pytest.raises(MfcError, match=message):
        Recipe(**fields)


@pytest.mark.parametrize(
    ("backbone", "image_size", "object_size", "expected"),
    [
        ("dinov2", (500, 375), 150, (3, 392, None)),
        ("dinov2", (640, 480), 40, (4, 560, None)),
        ("dinov2", (640, 480), 20, (5, 896, None)),
        ("dinov2", (5000, 4000), 50, (4, 560, 808)),
        ("dinov2", (4000, 333), 200, (3, 392, None)),
        ("resnet18", (500, 375), 150, (3, None, None)),
        ("resnet18", (640, 480), 40, (4, None, None)),
        ("resnet18", (640, 480), 20, (4, None, 323)),
    ],
)
def test_smaller_objects_get_a_higher_resolution(scenes, backbone, image_size, object_size, expected):
    dataset = replace_objects(scenes, image_size, object_size)
    recipe = configure_recipe(Recipe(), dataset, backbones.architecture(backbone))
    assert (recipe.levels, recipe.image_size, recipe.tiles) == expected


def test_given_fields_are_not_reconfigured(scenes):
    given = Recipe(levels=2, image_size=224, tiles=False, refine=False)
    recipe = configure_recipe(given, replace_objects(scenes, (5000, 4000), 50), DINOV2)
    assert (recipe.levels, recipe.image_size, recipe.tiles, recipe.refine) == (2, 224, False, False)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (Recipe(), (True, 224)),
        (Recipe(refine=False), (False, 512)),
        (Recipe(regress=False), (False, 512)),
        (Recipe(passthrough=False), (False, 512)),
        (recipes.PAPER_NARROW, (False, 256)),
    ],
)
def test_pyramid_gets_a_refiner_where_the_recipe_allows_one(scenes, recipe, expected):
    settings = configure_recipe(recipe, scenes, backbones.architecture("resnet18")).settings
    assert (settings.refine, settings.fc6) == expected


@pytest.mark.parametrize(
    ("objects_per_image", "tile_count", "expected"), [(1, 6, 300), (500, 600, 1200), (50, 6, 300), (500, 50, 640)]
)
def test_step_count_follows_the_objects_up_to_a_limit_per_tile(scenes, objects_per_image, tile_count, expected):
    dataset = replace_objects(scenes, (500, 375), 50, objects_per_image)
    assert choose_step_count(dataset, DINOV2, tile_count) == expected


@pytest.mark.parametrize("level_count", [1, 2, 3, 4, 5])
def test_training_scales_cover_every_searched_level(scenes, level_count):
    samples, recipe = replace_objects(scenes, (500, 375), 20).samples, Recipe(levels=level_count)
    sizes = [max(level.resized) for sample in samples for level in training_levels(sample, TINY, recipe)]
    octaves = np.log2(np.divide(sizes, TINY.input_size))
    assert all(abs(octaves - level_index).min() < 0.4 for level_index in range(level_count))
    assert octaves.max() < level_count - 0.5


def test_paper_recipe_uses_nine_square_unmirrored_scales(scenes):
    expected = [((round(TINY.input_size * scale),) * 2, False) for scale in SCALES]
    for item in trainer.plan_items(scenes.samples, TINY, recipes.PAPER):
        assert [(level.canvas, level.mirrored) for level in item.levels] == expected
