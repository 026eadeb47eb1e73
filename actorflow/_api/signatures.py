"""What type checkers see of `.remote` and `@method`. At run time there is only `starts_task`, which does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
    from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

    from actorflow._execution.streams import ObjectRefGenerator
    from actorflow._model.graph import Bound
    from actorflow._model.objects import ObjectRef

    P = ParamSpec("P")
    Q = ParamSpec("Q")
    T = TypeVar("T")
    A = TypeVar("A")
    B = TypeVar("B")
    C = TypeVar("C")
    D = TypeVar("D")
    E = TypeVar("E")
    F = TypeVar("F")
    T_co = TypeVar("T_co", covariant=True)
    Out_co = TypeVar("Out_co", covariant=True)  # What `.remote` gives: a ref, a generator of refs, or a handle.
    Arg: TypeAlias = T | ObjectRef[T]

    class Start(Generic[P, T_co, Out_co]):
        """`.remote`: takes the code's own arguments, and a ref in place of any of the first six positional ones.

        A signature cannot be mapped over, so there is one overload for each place that the last ref can have.
        `T_co` is the signature again, as a callable: mypy can take that apart, but not `P`.
        """

        # fmt: off
        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, Q], Any], Any],
            a: Arg[A], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, B, Q], Any], Any],
            a: Arg[A], b: Arg[B], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, B, C, Q], Any], Any],
            a: Arg[A], b: Arg[B], c: Arg[C], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, B, C, D, Q], Any], Any],
            a: Arg[A], b: Arg[B], c: Arg[C], d: Arg[D], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, B, C, D, E, Q], Any], Any],
            a: Arg[A], b: Arg[B], c: Arg[C], d: Arg[D], e: Arg[E], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        @overload
        def __call__(
            self: Start[..., Callable[Concatenate[A, B, C, D, E, F, Q], Any], Any],
            a: Arg[A], b: Arg[B], c: Arg[C], d: Arg[D], e: Arg[E], f: Arg[F], /, *args: Q.args, **kwargs: Q.kwargs,
        ) -> Out_co: ...
        # fmt: on
        def __call__(*args: Any, **kwargs: Any) -> Any: ...

    def starts_task(remote: Callable[Concatenate[Any, P], T]) -> Start[P, Callable[P, Any], T]: ...

    class Method(Generic[P, T_co, Out_co]):
        """A method under `@af.method`: called directly by its actor, and with `.remote` through `af.actor.typed`."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...
        @property
        def remote(self) -> Start[P, Callable[P, Any], Out_co]: ...
        @overload
        def options(self, *, num_returns: int | str, **options: Any) -> Method[P, T_co, Any]: ...
        @overload
        def options(self, **options: Any) -> Method[P, T_co, Out_co]: ...
        def options(self, **options: Any) -> Any: ...
        def bind(self, *args: Any, **kwargs: Any) -> Bound[Any]: ...

    class MethodDecorator(Protocol):
        @overload
        def __call__(
            self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
        ) -> Method[P, Coroutine[Any, Any, T], ObjectRef[T]]: ...
        @overload
        def __call__(
            self, function: Callable[Concatenate[Any, P], Iterator[T]], /
        ) -> Method[P, Iterator[T], ObjectRefGenerator[T]]: ...
        @overload
        def __call__(
            self, function: Callable[Concatenate[Any, P], AsyncIterator[T]], /
        ) -> Method[P, AsyncIterator[T], ObjectRefGenerator[T]]: ...
        @overload
        def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> Method[P, T, ObjectRef[T]]: ...

    class ManyReturnsMethod(Protocol):
        def __call__(self, function: Callable[Concatenate[Any, P], T], /) -> Method[P, T, Any]: ...

else:

    def starts_task(remote):
        return remote
