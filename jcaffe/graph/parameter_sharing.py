"""Matches a layer's blobs with its ``param`` specs, and ties those that share a name."""

import dataclasses
import math
from collections.abc import Iterable

from jcaffe.graph.ir import Node, ParameterRef
from jcaffe.graph.type_inference import BlobType
from jcaffe.schema import LayerParameter, ParamSpec


class ParameterSharing:
    """Tracks the owner and the multipliers of each blob, as layers are added in order."""

    def __init__(self) -> None:
        self._owners_by_name: dict[str, ParameterRef] = {}
        self._multipliers: dict[tuple[str, str], dict[str, float]] = {}

    def create_refs(
        self, node: str, spec: LayerParameter, types: dict[str, BlobType]
    ) -> tuple[ParameterRef, ...]:
        """The references of the next layer, given its blobs' ``types`` in file order."""
        stored_names = [name for name, blob in types.items() if blob.kind != "carry"]
        if len(spec.param) > len(stored_names):
            raise ValueError(
                f"param is given {len(spec.param)} times, for {len(stored_names)} blobs"
            )
        for blob, (name, (_, shape, _)) in zip(spec.blobs, types.items(), strict=False):
            if blob.size != math.prod(shape):
                raise ValueError(f'blobs: "{name}" needs the shape {shape}, not {blob.shape}')
        if spec.blobs and len(spec.blobs) != len(stored_names):
            raise ValueError(
                f"blobs is given {len(spec.blobs)} times, for {len(stored_names)} blobs"
            )
        specs = dict(zip(stored_names, spec.param, strict=False))
        refs = []
        for name, (kind, shape, dtype) in types.items():
            multiplier = float(kind == "param")
            ref = ParameterRef(name, kind, shape, (node, name), multiplier, multiplier, dtype=dtype)
            refs.append(self._tie_parameter(ref, specs[name]) if name in specs else ref)
        return tuple(refs)

    def _tie_parameter(self, ref: ParameterRef, spec: ParamSpec) -> ParameterRef:
        owner = self._owners_by_name.setdefault(spec.name, ref) if spec.name else ref
        prefix = f'param "{spec.name}" is shared with layer "{owner.owner[0]}"'
        if spec.share_mode == "PERMISSIVE":
            is_compatible = math.prod(ref.shape) == math.prod(owner.shape)
        else:
            is_compatible = ref.shape == owner.shape
        if not is_compatible:
            raise ValueError(f"{prefix}, where its shape is {owner.shape}, not {ref.shape}")
        if ref.kind != owner.kind:
            raise ValueError(f"{prefix}, but only one of the two trains it")
        dtypes = ["float" if each.dtype is None else each.dtype.name for each in (owner, ref)]
        if dtypes[0] != dtypes[1]:
            raise ValueError(f"{prefix}, where its dtype is {dtypes[0]}, not {dtypes[1]}")
        multipliers = self._multipliers.setdefault(owner.owner, {})
        for field in ("lr_mult", "decay_mult") if ref.kind == "param" else ():
            value = getattr(spec, field)
            if value is not None and multipliers.setdefault(field, value) != value:
                raise ValueError(
                    f"{prefix}, where its {field} is {multipliers[field]}, not {value}"
                )
        return ref._replace(owner=owner.owner, is_alias=owner is not ref)

    def resolve_shared_multipliers(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """Copy the multipliers that any layer specifies for a blob to all of its references."""

        def apply_multipliers(ref: ParameterRef) -> ParameterRef:
            multipliers = self._multipliers.get(ref.owner, {})
            return ref._replace(
                lr_mult=multipliers.get("lr_mult", ref.lr_mult),
                decay_mult=multipliers.get("decay_mult", ref.decay_mult),
            )

        return tuple(
            dataclasses.replace(n, parameter_refs=tuple(map(apply_multipliers, n.parameter_refs)))
            for n in nodes
        )
