"""What type checkers see of `@remote` itself. Only they import this module."""

# To a checker, a class is also a function and a generator is also a result. The first overload that fits is right.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
    from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

    from actorflow._api.classes import ActorClass
    from actorflow._api.functions import RemoteFunction
    from actorflow._api.handles import ActorHandle
    from actorflow._api.signatures import Start
    from actorflow._execution.streams import ObjectRefGenerator
    from actorflow._model.objects import ObjectRef

    P = ParamSpec("P")
    T = TypeVar("T")
    T_co = TypeVar("T_co", covariant=True)
    Class = TypeVar("Class", bound=type)

    class Construct:
        def __get__(self, actors: Actors[Callable[P, T]], _: object) -> Start[P, Callable[P, Any], ActorHandle[T]]: ...

    class Actors(ActorClass[Any], Generic[T_co]):
        """An actor class, by the type of the class itself, from which both checkers can read its constructor."""

        remote: Construct

    class Decorator(Protocol):
        """What `@remote(...)` is, once it has its options."""

        @overload
        def __call__(self, target: Class, /) -> Actors[Class]: ...
        @overload
        def __call__(self, target: Callable[P, Coroutine[Any, Any, T]], /) -> RemoteFunction[P, ObjectRef[T]]: ...
        @overload
        def __call__(self, target: Yields[P, T], /) -> RemoteFunction[P, ObjectRefGenerator[T]]: ...
        @overload
        def __call__(self, target: Callable[P, T], /) -> RemoteFunction[P, ObjectRef[T]]: ...

    class ManyReturns(Protocol):
        """With `num_returns`, the number of refs is a value, which a type cannot follow."""

        def __call__(self, target: Callable[P, Any], /) -> RemoteFunction[P, Any]: ...

    Yields: TypeAlias = Callable[P, Iterator[T] | AsyncIterator[T]]
