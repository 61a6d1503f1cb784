"""The detectors that MultiFC is compared with. Each is a package with a `model.py` and a `trainer.py`.

The five generations are `hog`, `rcnn`, `fast_rcnn`, `faster_rcnn` and `yolo`. The last three build on `shared_map`.
`common` has the other shared modules. `oquab` is a variant of MultiFC.
"""
