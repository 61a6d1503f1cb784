"""What Fast R-CNN, Faster R-CNN and YOLO have in common: one feature map for all their heads, and its training."""
