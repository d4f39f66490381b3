"""A small Faster R-CNN with random weights and all its post-processing, as PyTorch exports it."""

import warnings

import torch
from torchvision.models.detection import FasterRCNN, faster_rcnn, rpn
from torchvision.ops import MultiScaleRoIAlign

SIDE = 64


def export(path):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    network = FasterRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32),), ((0.5, 2.0),)),
        rpn_pre_nms_top_n_test=40,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(8 * 3 * 3, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=10,
    ).eval()
    pictures = [torch.rand(3, SIDE, SIDE)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, (pictures,), path, input_names=["picture"], dynamo=False, opset_version=17
        )
    return pictures[0].numpy()
