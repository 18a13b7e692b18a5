"""The part of `Net` that involves no weights: building, comparing, copying and editing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import jax
from jax.typing import DTypeLike

from jcaffe import compose, drawing, formats, summary
from jcaffe._utils.tables import Table
from jcaffe.errors import NetError, describe_value
from jcaffe.formats.files import FilePath
from jcaffe.graph import Plan, Shape, file_usage
from jcaffe.graph.builder import build_plan
from jcaffe.net.identity import compute_net_fingerprint, traces_user_code
from jcaffe.net.modes import collect_shared_configs
from jcaffe.net.options import check_argument_types, read_evidence
from jcaffe.passes.direct_convolution import mark_direct_convolutions
from jcaffe.registry import Catalog
from jcaffe.runtime import blob_arguments, call_arguments
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.compiler import Program
from jcaffe.runtime.options import ExecutionOptions, parse_compute_dtype
from jcaffe.schema import NetParameter, NetState

_EXECUTION_OPTIONS = ("backward", "compute_dtype", "optimise")  # The plan is independent of these.


class NetBase:
    """A definition with its options and its plan. `Net` documents the arguments."""

    def __init__(
        self,
        definition: NetParameter,
        phase: str = "test",
        *,
        level: int = 0,
        stages: Sequence[str] = (),
        root: FilePath = ".",
        shapes: Mapping[str, Sequence[int]] | None = None,
        train: bool | None = None,
        engines: Mapping[str, str] | None = None,
        weights: FilePath | bytes | Sequence[formats.StoredLayer] | None = None,
        catalog: Catalog | None = None,
        backward: Literal["hand", "auto"] = "hand",
        compute_dtype: DTypeLike | None = None,
        optimise: bool = True,
    ) -> None:
        check_argument_types(
            definition=definition,
            level=level,
            stages=stages,
            root=root,
            shapes=shapes,
            engines=engines,
            catalog=catalog,
        )
        call_arguments.check_train(train)
        if str(phase).lower() not in ("train", "test"):
            raise NetError(f'phase must be "train" or "test", not {describe_value(phase)}')
        self.definition = definition
        self.phase = phase.lower()
        self.level, self.train = int(level), None if train is None else bool(train)
        self.stages = (stages,) if isinstance(stages, str) else tuple(stages)
        self.root = Path(root).absolute()
        self.engines = dict(engines or {})
        self.catalog = Catalog(catalog)
        self.catalog.capture_types(definition.layer)
        self._stored_evidence = read_evidence(weights)
        self._shapes = {
            name: blob_arguments.parse_shape(name, dims) for name, dims in (shapes or {}).items()
        }
        self.plan: Plan = self._build_plan(self.train, self._shapes)
        file_usage.check_writers([self.plan], self.root)
        self._plans = {self.phase == "train" if train is None else bool(train): self.plan}
        self._set_options(backward, compute_dtype, optimise)

    __init__.__qualname__ = "Net"  # The name in Python's error for an unknown keyword.

    def _build_plan(
        self,
        train: bool | None,
        shapes: Mapping[str, Shape],
        configs: Mapping[str, Any] | None = None,
    ) -> Plan:
        definition = self.definition
        state = NetState(
            phase="TRAIN" if self.phase == "train" else "TEST",
            level=self.level,
            stage=(*(definition.state.stage if definition.state else ()), *self.stages),
        )
        plan = build_plan(
            definition,
            state,
            train=train,
            root=self.root,
            shapes=shapes,
            engines=self.engines,
            catalog=self.catalog,
            stored=self._stored_evidence,
            configs=configs,
        )
        return mark_direct_convolutions(plan)

    def _get_plan(self, train: bool | None) -> Plan:
        """The plan of a mode. The other mode's is built once, without reading any data source."""
        if train is None:
            return self.plan
        call_arguments.check_train(train)
        if (train := bool(train)) not in self._plans:
            with jax.core.eval_context():  # The plan outlives any trace that encloses this call.
                configs = collect_shared_configs(self.plan)
                self._plans[train] = self._build_plan(train, self.inputs, configs)
        return self._plans[train]

    def _set_options(self, backward: str, compute_dtype: DTypeLike | None, optimise: bool) -> None:
        if backward not in ("hand", "auto"):
            raise NetError(f'backward must be "hand" or "auto", got {backward!r}')
        check_argument_types(optimise=optimise)
        self.backward, self.optimise = backward, bool(optimise)
        self.compute_dtype = parse_compute_dtype(compute_dtype)
        self.mode = ExecutionOptions(
            backward == "hand", self.compute_dtype, self.plan.force_backward, self.optimise
        )
        self._programs = ProgramCache[Program]()
        self._fingerprint: str | None = None
        if traces_user_code(self.plan):
            hash(self)  # Record the code's globals before a notebook can reassign them.

    @property
    def fingerprint(self) -> str:
        """A digest of the definition, the options and the layers' code. Equal nets share it."""
        if self._fingerprint is None:
            stages, engines = set(self.stages), sorted(self.engines.items())
            options = self.phase, self.level, stages, self.root, self.train, engines, self.mode
            self._fingerprint = compute_net_fingerprint(
                self.definition, self.plan, self.catalog, options
            )
        return self._fingerprint

    def __eq__(self, other: object) -> bool:
        return (
            self.fingerprint == other.fingerprint if isinstance(other, NetBase) else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __copy__(self) -> Self:
        net = object.__new__(type(self))
        vars(net).update(vars(self))
        return net

    def __getstate__(self) -> bytes:
        from jcaffe.registry.pickling import serialize_value  # Few programs need cloudpickle.

        return serialize_value((self.get_arguments(), self.inputs))

    def __setstate__(self, content: bytes) -> None:
        from jcaffe.registry.pickling import deserialize_value

        arguments, input_shapes = deserialize_value(content)
        # With every input's shape, the net is built without its data sources.
        NetBase.__init__(self, **arguments | {"shapes": input_shapes})
        self._shapes = arguments["shapes"]

    def get_arguments(self) -> dict[str, Any]:
        """Collect the constructor's arguments.

        Returns:
            The keyword arguments of `Net` that rebuild this net.
        """
        names = ("definition", "phase", "level", "stages", "root", "train", "engines", "catalog")
        arguments = {name: getattr(self, name) for name in (*names, *_EXECUTION_OPTIONS)}
        return arguments | {"shapes": self._shapes, "weights": self._stored_evidence}

    def get_traced_content(self) -> tuple[Plan, ExecutionOptions]:
        """Return everything that `run` reads while it is traced, for the compile cache's key.

        Returns:
            The plan and the execution options. They do not cover a call that passes ``train``.
        """
        return self.plan, self.mode

    @classmethod
    def from_prototxt(cls, path: FilePath, phase: str = "test", **options: Any) -> Self:
        """Read a net from a prototxt file, in any version of Caffe's format.

        Args:
            path: The file's path.
            phase: "train" or "test".
            **options: Keyword arguments of `Net`.

        Returns:
            The net.
        """
        return cls(formats.read_net(path), phase, **options)

    @classmethod
    def from_string(cls, text: str, phase: str = "test", **options: Any) -> Self:
        """Parse a net from prototxt text.

        Args:
            text: The net's definition.
            phase: "train" or "test".
            **options: Keyword arguments of `Net`.

        Returns:
            The net.
        """
        return cls(formats.parse_net(text), phase, **options)

    @classmethod
    def from_layers(cls, *tops: compose.Top, name: str = "", **options: Any) -> Self:
        """Build a net from layer calls.

        Args:
            *tops: The blobs to compute, from `jcaffe.compose.layers` or `top`.
            name: The net's name.
            **options: Keyword arguments of `Net`, including ``phase``.

        Returns:
            A net of the layers that ``tops`` depend on, in creation order.
        """
        catalog = Catalog(options.pop("catalog", None))
        return cls(compose.build_definition(tops, name, catalog), catalog=catalog, **options)

    def top(self, blob: str) -> compose.Top:
        """Return a blob as a symbolic input for new layer calls.

        Args:
            blob: The blob's name, as in `shapes`.

        Returns:
            A `jcaffe.compose.Top` that includes the layers that the blob depends on.
        """
        return self._tops[blob_arguments.validate_blob_name(self.plan, blob)]

    @functools.cached_property
    def _tops(self) -> dict[str, compose.Top]:
        return compose.create_tops(self.plan, self._shapes.keys(), self.train is False)

    def __call__(
        self,
        *tops: compose.Top,
        prefix: str = "",
        shared: bool = False,
        outputs: str | Sequence[str] | None = None,
        **named_tops: compose.Top,
    ) -> Any:
        """Apply the net's layers to symbolic tops, as a block of a larger net.

        The layers of a net with ``train=False`` keep their test behavior in the larger net.

        Args:
            *tops: One top for each of the `inputs` that ``outputs`` depend on, in order.
            prefix: The prefix of the new layers' and blobs' names. Calls with the same prefix
                share their weights.
            shared: Whether to share weights with this net's other calls that set ``shared``.
            outputs: The name of the blob to return, or several. Defaults to the net's `outputs`.
            **named_tops: Tops by the name of the blob that each replaces.

        Returns:
            A `jcaffe.compose.Top`, or a tuple of them for several outputs.
        """
        return compose.apply_plan(
            self.plan, tops, named_tops, prefix, shared, outputs, self.train is False
        )

    def replace_layers(self, select: compose.Selector, build: Callable[..., Any]) -> Self:
        """Copy the net with some layers replaced. The other layers keep their names.

        Args:
            select: A layer's name or type, several of them, or a predicate on a ``LayerParameter``.
            build: Maps a selected layer's bottoms to its new tops, such as ``layers.Swish``. It
                receives the layer's definition as ``spec`` if it has that parameter.

        Returns:
            The new net.
        """
        return self.replace(
            **compose.replace_layers(self.definition, self.plan, self.catalog, select, build)
        )

    def insert_layers(
        self,
        build: Callable[..., Any],
        *,
        after: compose.Selector | None = None,
        before: compose.Selector | None = None,
    ) -> Self:
        """Copy the net with additional layers. The existing layers keep their names.

        Args:
            build: Maps a top to a new top, as in `replace_layers`.
            after: Selects the layers to whose first top ``build`` is applied.
            before: Selects the layers to whose first bottom ``build`` is applied.

        Returns:
            The new net.
        """
        return self.replace(
            **compose.insert_layers(self.definition, self.plan, self.catalog, build, after, before)
        )

    def to_prototxt(self) -> str:
        """Serialize the definition.

        Returns:
            Prototxt text that Caffe can parse.

        Raises:
            NetError: If the net has a Lambda layer.
        """
        return compose.format_prototxt(self.definition, self.plan)

    def replace(self, **changes: Any) -> Self:
        """Copy the net with different options.

        Args:
            **changes: The arguments of `Net` to override.

        Returns:
            A new net with the same layer implementations, even if types were registered again
            since.
        """
        arguments = self.get_arguments() | changes
        if not changes.keys() <= set(_EXECUTION_OPTIONS):
            return type(self)(**arguments)
        net = self.__copy__()
        net._set_options(*(arguments[name] for name in _EXECUTION_OPTIONS))
        return net

    @property
    def name(self) -> str:
        """The name in the definition."""
        return self.definition.name

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shape of each input of `apply`, by name: the tops of Input and data layers."""
        return {name: self.plan.shapes[blob] for name, blob in self.plan.inputs.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the default outputs of `apply`: the blobs that no layer consumes."""
        return self.plan.outputs

    @property
    def shapes(self) -> dict[str, Shape]:
        """Every blob's shape. ``blob@layer`` is a blob before a later in-place layer's write."""
        return dict(self.plan.shapes)

    @property
    def on_host(self) -> bool:
        """Whether a layer runs on the host. Inside a trace it runs as a callback."""
        return any(node.layer.host for node in self.plan.nodes)

    @property
    def lr_mult(self) -> dict[str, dict[str, float]]:
        """Each parameter's ``lr_mult``, in a pytree like ``params``, as for `optax.masked`."""
        return self._collect_multipliers("lr_mult")

    @property
    def decay_mult(self) -> dict[str, dict[str, float]]:
        """Each parameter's ``decay_mult``, in a pytree like ``params``."""
        return self._collect_multipliers("decay_mult")

    def _collect_multipliers(self, field: str) -> dict[str, dict[str, float]]:
        values = {ref.owner: getattr(ref, field) for ref in self.plan.parameter_refs}
        return self.plan.build_trees(values)[0]

    def _build_summary(self) -> Table:
        title = f"{self.name or self.definition.source} ({self.phase} phase)"
        return summary.build_table(self.plan, title)

    def __repr__(self) -> str:
        return self._build_summary().to_text()

    def _repr_html_(self) -> str:
        return drawing.render_html(self.plan) or self._build_summary().to_html()
