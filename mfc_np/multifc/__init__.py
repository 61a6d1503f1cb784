"""The paper's detector. Start with `plain.py`, which calls the stages in order.

The stages:    pyramid, (the trunk), windows, blobs, neck, experts, context, scores, refinement
The model:     settings, model, stages, plain_detector; `nested` and `fast/` hold the faster forms of some stages
`explain()`:   explain, explanation, saliency
Its training:  recipes, scales, labels, mining, trainer; `training/` holds the trainer's parts
"""
