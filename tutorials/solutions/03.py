"""Worked solutions for notebook 3, about the pyramid and its windows."""


def my_window_places(rows, columns, height, width):
    # The last window touches the bottom edge, so it starts at row `rows - height`. `range` stops before its
    # argument, hence the + 1.
    positions = []
    for row in range(rows - height + 1):
        # The inner loop is over the columns, so the positions come row by row.
        for column in range(columns - width + 1):
            positions.append((row, column))
    return positions


def my_window_box(row, column, height, width):
    stride, extra = 32, 35
    # One cell to the right is one stride to the right. Note the order: x comes from the column, and y from the row.
    x0 = stride * column
    y0 = stride * row
    # A map of n cells needs stride * n + extra pixels. For 6 cells that is 227, the whole of the first canvas.
    x1 = x0 + stride * width + extra
    y1 = y0 + stride * height + extra
    return x0, y0, x1, y1


def my_image_box(box, corner, resized, original):
    # The image was first resized and then placed on the canvas. We undo these steps in the opposite order.
    x0, y0, x1, y1 = box
    left, top = corner
    x0, x1 = x0 - left, x1 - left
    y0, y1 = y0 - top, y1 - top
    # The resized width and height were rounded to integers, so the two scale factors can differ a little.
    scale_x = original[0] / resized[0]
    scale_y = original[1] / resized[1]
    return x0 * scale_x, y0 * scale_y, x1 * scale_x, y1 * scale_y


def my_iou(a, b):
    # The intersection starts at the later of the two starts, and ends at the earlier of the two ends.
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    # If the boxes are apart, the width or the height is negative. Each is limited separately, because the product of
    # two negative numbers would be positive.
    intersection = max(width, 0) * max(height, 0)
    area_a = (a[2] - a[0]) * (a[3] - a[1])
    area_b = (b[2] - b[0]) * (b[3] - b[1])
    # Both areas include the intersection, so their sum has it once too often.
    return intersection / (area_a + area_b - intersection)
