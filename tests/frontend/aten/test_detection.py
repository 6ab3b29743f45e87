"""torchvision's ops, in the environment that has it."""

import pytest
import torch

from tests.entries import ENTRIES, through
from tests.support import Compiled, assert_like_eager

pytestmark = pytest.mark.optional


@pytest.fixture(scope="module")
def vision():
    import torchvision.ops

    @torch.library.register_fake("torchvision::nms", allow_override=True)
    def any_count(boxes, scores, threshold):
        """torchvision's own makes a traced graph assert that two boxes are kept."""
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    return torchvision.ops


def boxes(count, extent=20):
    """Whole numbers, so that overlaps tie with a threshold. Some have no area, and some reach out of the image."""
    corners = torch.randint(-3, extent, (count, 2))
    return torch.cat([corners, corners + torch.randint(12, (count, 2))], 1).float()


@pytest.mark.parametrize("entry", ENTRIES)
def test_nms(executor, entry, vision):
    def detect(boxes, scores):
        return [boxes[vision.nms(boxes, scores, threshold)] for threshold in (0.0, 0.2, 0.5)]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = through(entry, detect, boxes(9), torch.rand(9), executor=executor)
        for count in (200, 7, 1, 0):
            args = boxes(count), torch.randint(9, (count,)).float()
            torch.testing.assert_close(compiled(*args), detect(*args), rtol=0, atol=0)


def regions(count):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count) + torch.rand(count, 4)], 1)


@pytest.mark.parametrize("entry", ENTRIES)
def test_roi_align(executor, entry, vision):
    def pool(x, rois):
        return [
            vision.roi_align(x, rois, (2, 3), *each) for each in [(0.5, 2, False), (1.0, -1, True), (0.7, 0, False)]
        ]

    compiled = through(entry, pool, torch.randn(2, 3, 9, 11), regions(6), executor=executor)
    for args in [(torch.randn(2, 3, 14, 12), regions(12)), (torch.randn(2, 3, 1, 4), regions(1))]:
        torch.testing.assert_close(compiled(*args), pool(*args))
    assert compiled(args[0], regions(0))[0].shape == (0, 3, 2, 3)


@pytest.mark.parametrize("ratio", [2, -1])
def test_roi_align_has_eagers_gradient(executor, ratio, vision):
    def pool(x, rois):
        return vision.roi_align(x, rois, 3, 0.6, ratio, aligned=True)

    x, rois, grad = torch.randn(2, 3, 9, 11, requires_grad=True), regions(8), torch.randn(8, 3, 3, 3)
    got, want = (torch.autograd.grad(each(x, rois), x, grad) for each in (Compiled(pool, executor), pool))
    torch.testing.assert_close(got, want)


def test_a_region_of_an_image_that_is_not_there_raises(vision):
    def pool(x, rois):
        return vision.roi_align(x, rois, 2)

    compiled = assert_like_eager(pool, x := torch.randn(2, 1, 4, 4), regions(3))
    with pytest.raises(IndexError, match="batch"):
        compiled(x, regions(3) + 2)
