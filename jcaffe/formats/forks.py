"""Maps unsupported types and fields to their fork of Caffe, and lists the ignorable fields."""

# Each fork's names that jcaffe does not support, taken from the fork's source.
_FORKS = {
    "SSD (weiliu89/caffe)": """
        AnnotatedData MultiBoxLoss DetectionEvaluate annotated_data_param multibox_loss_param
        detection_evaluate_param resize_param emit_constraint distort_param expand_param
        noise_param eval_type ap_version plateau_winsize""",
    "R-FCN (daijifeng001/caffe-rfcn)": """
        BoxAnnotatorOHEM box_annotator_ohem_param PRE_FIXED pre_fixed_normalizer""",
    "SegNet (alexgkendall/caffe-segnet)": """
        DenseImageData dense_image_data_param weight_by_label_freqs class_weighting""",
    "PSPNet (hszhao/PSPNet) or DeepLab": """
        ImageSegData SegAccuracy seg_accuracy_param update_global_stats label_type scale_factors
        DenseCRF MatRead MatWrite""",
    "HED (s9xie/hed)": "ImageLabelmapData",
    "MobileNet-YOLO (eric612/MobileNet-YOLO)": """
        Yolov3 RegionLoss YoloSeg yolov3_param region_loss_param gaussian_box stagelr stageiter""",
    "NVCaffe (NVIDIA/caffe)": """
        TRT trt_param rampup_interval rampup_lr min_lr larc larc_eta larc_policy larc_turbo
        max_momentum momentum_policy momentum_power weight_decay_policy weight_decay_power
        torch_pooling label_smoothing DetectNetTransformation""",
    "SphereFace (wy1iu/sphereface)": "MarginInnerProduct margin_inner_product_param",
    "caffe-face (ydwen/caffe-face)": "CenterLoss center_loss_param",
    "NormFace (happynear/caffe-windows)": "InnerDistance normalize_param",
    "C3D (facebookarchive/C3D)": """
        Deconvolution3D VideoData kernel_depth temporal_stride temporal_pad""",
    "FlowNet's training code (lmb-freiburg/flownet2)": """
        CustomData L1Loss FlowAugmentation GenerateAugmentationParameters l1_loss_param
        coeff_schedule_param lmult_pow""",
    "C++ Faster R-CNN (makefile/frcnn)": """
        FrcnnProposal FrcnnAnchorTarget FrcnnProposalTarget FrcnnRoiData""",
    "MS-CNN (zhaoweicai/mscnn)": "DetectionLoss ProposalTarget",
    "MNC (daijifeng001/MNC)": "MaskPooling MaskResize ROIWarping",
    "TL-SSD (julimueller/tl_ssd)": "offset_w do_state_prediction",
    "OpenVINO's toolbox (openvinotoolkit/training_toolbox_caffe)": "DetectionOutputExtended",
    "compact bilinear pooling (gy20073/compact_bilinear_pooling)": """
        Bilinear CompactBilinear SignedSqrt""",
    "TensorRT, where it denotes a plugin of the application that loads the net": "IPlugin",
    "TSN (yjxiong/caffe)": "BatchReduction richness",
    "py-RFCN-priv (soeaver/py-RFCN-priv)": "SeLu SeLuDropout",
    "Ristretto (pmgysel/caffe) or Intel's Caffe": """
        ConvolutionRistretto FcRistretto quantization_param""",
}


def _normalize_name(name: str) -> str:
    return name.replace("_", "").lower()


_FORKS_BY_NAME = {
    _normalize_name(name): fork for fork, names in _FORKS.items() for name in names.split()
}

# NVCaffe's choice of precision and of cuDNN algorithm. jcaffe computes in the net's own dtype.
_NVCAFFE_SETTINGS = {"forward_type", "backward_type", "forward_math", "backward_math"}
_NVCAFFE_SETTINGS |= {"cudnn_math_override"}

_NVCAFFE_NET_FIELDS = {f"default_{name}" for name in _NVCAFFE_SETTINGS}
_NVCAFFE_NET_FIELDS |= {"global_grad_scale", "global_grad_scale_adaptive", "reduce_buckets"}
_NVCAFFE_NET_FIELDS |= {"eltwise_mem_sharing", "default_conv_algos_override"}
_NVCAFFE_CONVOLUTION_FIELDS = {"cudnn_convolution_algo_seeker", "conv_algos_override"}

# The ignored fields that identify a net as NVCaffe's.
NVCAFFE_FIELDS = _NVCAFFE_SETTINGS | _NVCAFFE_NET_FIELDS | _NVCAFFE_CONVOLUTION_FIELDS

# Fields that affect only speed, memory or logging in their fork, keyed by message name.
_IGNORABLE_FIELDS = {
    "NetParameter": _NVCAFFE_NET_FIELDS,
    "LayerParameter": _NVCAFFE_SETTINGS | {"reshape_every_iter"},
    "ConvolutionParameter": _NVCAFFE_CONVOLUTION_FIELDS,
    "DataParameter": {"threads", "parser_threads"},
    "TransformationParameter": {"use_gpu_transform"},
    "SolverParameter": {"solver_data_type", "store_blobs_in_old_format", "show_per_class_result"},
}


def is_ignorable_field(message: str, field: str) -> bool:
    """Return whether a fork's ``field`` of ``message`` can be ignored without changing results."""
    return field == "engine" or field in _IGNORABLE_FIELDS.get(message, ())


def find_fork(name: str) -> str | None:
    """Find the fork of Caffe that defines a name which jcaffe does not support.

    Args:
        name: A layer type, field name or enum value. Case and underscores are ignored.

    Returns:
        The fork's name and repository, or None if the name is unknown.
    """
    return _FORKS_BY_NAME.get(_normalize_name(name))
