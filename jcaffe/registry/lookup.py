"""The table of layers, by type name."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any

from jcaffe import formats
from jcaffe._utils import builtin_loader
from jcaffe.errors import NetError, describe_value, format_suggestions
from jcaffe.registry.contract import Layer
from jcaffe.schema import LayerParameter, get_block_name

# Under one type name: a layer for each engine and each name of a `when` predicate.
Variants = dict[tuple[str | None, str | None], Layer]

_LAYERS: dict[str, Variants] = {}


def layer(type: str, *aliases: str, **declared: Any) -> Callable[[Callable[..., Any]], Layer]:
    """Register a forward function under a type name.

    Registering a name again replaces it, so a notebook cell can be run twice.

    Args:
        type: The type name that a prototxt uses.
        *aliases: Further type names for the same layer.
        **declared: Declarations, which are the attributes of `Layer`.

    Returns:
        A decorator that turns ``forward(cfg, params, x) -> y`` into a registered `Layer`.

    Raises:
        TypeError: If a declaration is unknown, or an argument has the wrong type.

    Example:
        >>> @layer("Double")
        ... def double(cfg, params, x):
        ...     return 2 * x
        >>> get("Double")(None, {}, 3)
        6
    """
    if not isinstance(type, str):
        raise TypeError('jcaffe.layer needs a type name, as in @jcaffe.layer("MyLayer")')
    if invalid := [alias for alias in aliases if not isinstance(alias, str)]:
        raise TypeError(
            f"an alias must be a type name, not {invalid[0]!r}; pass a block as config="
        )
    if not isinstance(declared.get("engine"), str | None):
        raise TypeError(f"engine must be a name, not {declared['engine']!r}")
    for hook in ("when", "select_engine", "upgrade_blobs"):
        if not (declared.get(hook) is None or callable(declared[hook])):
            raise TypeError(f"{hook} must be a function, not {declared[hook]!r}")
    fields = [field.name for field in dataclasses.fields(Layer)]
    for name, value in declared.items():
        if name not in fields:
            raise TypeError(f'a layer cannot declare "{name}".{format_suggestions(name, fields)}')
        if name in ("params", "state", "carry", "order") and isinstance(value, str):
            declared[name] = (value,)
    _check_declarations(declared)
    if declared.get("data"):
        declared = {"bottoms": 0, "tops": (1, None)} | declared
    builtin_loader.load_builtin_layers()  # First, so that a user's layer replaces a built-in one.

    def register_forward(forward: Callable[..., Any]) -> Layer:
        _check_forward(forward, bool(declared.get("data")))
        entry = Layer(type=type, forward=forward, **declared)
        for name in (type, *aliases):
            _add_variant(name, entry)
        return entry

    return register_forward


def _check_declarations(declared: dict[str, Any]) -> None:
    """Raise `TypeError` for a declaration that would otherwise fail when a net is built."""
    config = declared.get("config")
    for block in config if isinstance(config, tuple) else () if config is None else (config,):
        if not inspect.isclass(block):
            raise TypeError(f"config must be a @jcaffe.config class, not {describe_value(block)}")
        get_block_name(block)
    for name in ("params", "state", "carry", "order"):
        names = declared.get(name, ())
        if not (isinstance(names, tuple | list) and all(isinstance(x, str) for x in names)):
            raise TypeError(
                f"{name} must be a tuple of names, not {describe_value(names)}; def_init creates "
                "the arrays"
            )
    for name in ("bottoms", "tops"):
        match count := declared.get(name, 1):
            case Integral() | [Integral(), Integral() | None]:
                pass
            case _:
                raise TypeError(f"{name} must be a count or (min, max), not {reprlib.repr(count)}")
    if not isinstance(labels := declared.get("labels", ()), Collection):
        raise TypeError(f"labels must be a tuple of indices, such as (1,), not {labels!r}")


def _check_forward(forward: Any, is_data: bool) -> None:
    """Raise `TypeError` unless ``forward`` accepts the positional arguments of the contract."""
    expected = ("cfg",) if is_data else ("cfg", "params", "x")
    signature = f"a function of ({', '.join(expected)})"
    if inspect.isclass(forward) or not callable(forward):
        raise TypeError(f"jcaffe.layer decorates {signature}, not {describe_value(forward)}")
    try:
        inspect.signature(forward).bind_partial(*expected)
    except TypeError:
        raise TypeError(
            f"the forward must be {signature}, not of {inspect.signature(forward)}"
        ) from None


def _add_variant(name: str, entry: Layer) -> None:
    variants = _LAYERS.setdefault(name, {})
    if entry.when is None:
        for replaced in [key for key in variants if key[0] == entry.engine]:
            del variants[replaced]
    variants[entry.engine, getattr(entry.when, "__name__", None)] = entry


def name_default_engine(type: str, engine: str) -> None:
    """Name a type's default layers, so that ``engines=`` can bypass their ``select_engine``.

    Args:
        type: A registered type name.
        engine: The engine name to assign.
    """
    variants = _LAYERS[type]
    variants |= {(engine, when): entry for (name, when), entry in variants.items() if name is None}


def prefer(type: str, engine: str) -> None:
    """Make an engine its type's default, regardless of the evidence, for nets built later.

    This is for pycaffe and ``cv2.dnn`` scripts, whose calls have no ``engines`` argument.

    Args:
        type: A registered type name. Its aliases are affected too.
        engine: The name of one of its variants.

    Raises:
        NetError: If the type or the engine is unknown.
    """
    preferred = get(type, engine)
    for name, variants in _LAYERS.items():
        if preferred in variants.values():
            for entry in [variant for key, variant in variants.items() if key[0] == engine]:
                _add_variant(name, dataclasses.replace(entry, engine=None, select_engine=None))


def list_types() -> list[str]:
    """List the registered layer types.

    Returns:
        The type names and aliases, sorted.
    """
    builtin_loader.load_builtin_layers()
    return sorted(_LAYERS)


def list_variants(type: str) -> list[Layer]:
    """List the layers that are registered under a type name.

    Args:
        type: A type name. A legacy enum name such as ``MY_MAXOUT`` matches ``MyMaxout``.

    Returns:
        Each distinct layer, in the order of registration.
    """
    return list(dict.fromkeys(get_variants(type).values()))


def get_variants(type: str) -> Variants:
    """The table entry for a type name, or a `NetError` that says how to add the type."""
    builtin_loader.load_builtin_layers()
    if type not in _LAYERS and type.isupper():
        normalized_name = type.replace("_", "")
        type = next(
            (name for name in _LAYERS if name.replace("_", "").upper() == normalized_name), type
        )
    if type not in _LAYERS:
        fork = formats.find_fork(type)
        origin = (
            f" It comes from {fork}." if fork else format_suggestions(type, _LAYERS, cutoff=0.7)
        )
        raise NetError(
            f'unknown layer type "{type}".{origin} To add it, decorate its forward function with '
            f'@jcaffe.layer("{type}"); on the command line, load that file with --import.'
        )
    return _LAYERS[type]


def get(type: str, engine: str | None = None, spec: LayerParameter | None = None) -> Layer:
    """Look up a layer by its type name.

    Args:
        type: A registered type name.
        engine: The name of a variant, or None for the default.
        spec: The layer's definition, which selects among layers that declare ``when``.

    Returns:
        The most recently registered layer that matches.

    Raises:
        NetError: If the type or the engine is unknown, or no layer accepts ``spec``.
    """
    return choose_variant(get_variants(type), type, engine, spec)


def choose_variant(
    known: Variants, type: str, engine: str | None, spec: LayerParameter | None
) -> Layer:
    """The newest layer of that ``engine`` whose ``when`` accepts ``spec``."""
    candidates = [candidate for key, candidate in known.items() if key[0] == engine]
    if not candidates:
        engines = ", ".join(sorted({name or "the default" for name, _ in known}))
        raise NetError(f'{type} has no engine "{engine or "default"}"; it has: {engines}')
    for candidate in reversed(candidates):
        if spec is None or candidate.when is None or candidate.when(spec):
            return candidate
    raise NetError(f"none of the layers named {type} takes these bottoms and fields")
