"""The layer classes that a script has registered, as with ``cv2.dnn_registerLayer``."""

# A stack per layer type: the last registered class is used.
CLASSES: dict[str, list[type]] = {}


def registerLayer(type: str, cls: type) -> None:
    """Compute the layers of a type, built-in or not, with a Python class.

    Args:
        type: The layer type.
        cls: Instantiated as ``cls(params, blobs)``, where ``params`` is a flat dict of the layer's
            fields. Its methods ``getMemoryShapes(shapes)`` and ``forward(inputs)`` each return a
            list with one entry per top.
    """
    CLASSES.setdefault(type, []).append(cls)


def unregisterLayer(type: str) -> None:
    """Undo the last `registerLayer` call for a type.

    Args:
        type: The layer type.
    """
    del CLASSES.get(type, [])[-1:]
