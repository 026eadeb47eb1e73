import pickle

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from actorflow._format.fingerprint import fingerprint


def assert_distinct_and_equal_to_their_copies(values):
    prints = list(map(fingerprint, values))
    assert len(set(prints)) == len(values)
    for protocol in (4, 5):
        assert list(map(fingerprint, pickle.loads(pickle.dumps(values, protocol)))) == prints


@pytest.mark.parametrize(
    "dtype", [np.dtype("u1,f8", align=True), np.dtype([("a", np.dtype("u1,i4", align=True), 2)]), np.longdouble]
)
def test_padding_does_not_count(dtype):
    def ones(filling):
        array = np.full(3 * np.dtype(dtype).itemsize, filling, np.uint8).view(dtype)
        if array.dtype.names:
            array[:] = 1
        else:
            np.add(np.zeros(3, dtype), 1, out=array)
        return array

    assert fingerprint(ones(0)) == fingerprint(ones(255)) != fingerprint(np.zeros(3, dtype))
    assert fingerprint(ones(0)[0]) == fingerprint(ones(255)[0])


def test_the_layout_of_an_array_does_not_count():
    array = np.arange(6.0).reshape(2, 3)
    others = [np.asfortranarray(array), np.repeat(array, 2, axis=1)[:, ::2], array.astype(">f8")]
    assert set(map(fingerprint, others)) == {fingerprint(array)}
    assert fingerprint(np.array([np.nan])) == fingerprint(-np.array([np.nan]))


def test_arrays_of_every_kind_are_told_apart():
    assert_distinct_and_equal_to_their_copies(
        [
            *(
                np.array([number]).astype(dtype)
                for number in (0, 1)
                for dtype in ["?", "i8", "f2", "G", "M8[s]", "M8[D]", "U1", "T", "O"]
            ),
            *(np.empty(0), np.empty((0, 2)), np.array(1), np.int64(1), np.int32(1), np.float64(1), np.str_("1")),
            *(np.datetime64(1, "s"), np.longdouble(1), np.array([{"a": 1}]), np.array([{"a": 2}])),
            *(np.rec.array([(1, name)], [("id", "i4"), ("name", "O")]) for name in "ab"),
            *(np.ma.array([1, 2], mask=mask) for mask in ([0, 0], [0, 1])),
        ]
    )


def frame(**changed):
    columns = {
        "id": [1, 2],
        "price": [1.5, None],
        "name": ["a", None],
        "text": pd.array(["ab", "c"], "string"),
        "anything": [[1], "a"],
        "count": pd.array([1, None], "Int64"),
        "size": pd.Categorical(["s", "m"]),
        "at": pd.date_range("2020", periods=2, tz="UTC"),
        "span": pd.arrays.IntervalArray.from_breaks([0, 1, 2]),
    }
    return pd.DataFrame(columns | changed)


@pytest.mark.parametrize("more", [{}, {f"more{index}": [index, 1.0] for index in range(40)}], ids=["narrow", "wide"])
def test_a_frame_is_known_by_its_data_and_not_by_its_blocks(more):
    whole = frame(**more)
    pieced = pd.concat([whole[[name]] for name in whole], axis=1)
    pieced.loc[0], pieced.columns.is_unique
    assert fingerprint(pieced) == fingerprint(whole)
    assert_distinct_and_equal_to_their_copies(
        [
            *(whole, whole[:0], whole[::-1], whole.rename_axis("row"), whole.rename(columns={"id": "key"})),
            *(whole.set_index("id"), whole.set_index(["id", "text"]), whole["id"], whole["id"].rename("key")),
            *(frame(**more, **{name: whole[name].array[::-1]}) for name in frame()),
            frame(**more, text=pd.array(["a", "bc"], "string")),
            frame(**more, at=pd.date_range("2020", periods=2)),
        ]
    )


@pytest.mark.parametrize(
    "last", ["", "é€", "x" * 300, "x" * 9000, None], ids=["empty", "accents", "long", "huge", "missing"]
)
def test_text_is_the_same_in_arrow_and_in_python(last):
    plain, arrow = (pd.Series(["a", "bc", "", last], dtype=f"string[{how}]") for how in ("python", "pyarrow"))
    for part in (lambda s: s, lambda s: s[1:], lambda s: s[2:], lambda s: s[:0], lambda s: pd.concat([s[1:], s[:2]])):
        assert fingerprint(part(plain)) == fingerprint(part(arrow))


def test_a_tensor_is_known_by_its_data_and_not_by_its_storage():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3)
    assert fingerprint(tensor) == fingerprint(tensor.T.contiguous().T) == fingerprint(tensor.repeat(2, 1)[2:])
    others = [tensor + 1, tensor.T, tensor.bfloat16(), tensor > 1, tensor[0, 0], tensor[:0], tensor[:1, 1]]
    assert_distinct_and_equal_to_their_copies([tensor, *others, torch.nn.Parameter(tensor), torch.nn.Linear(2, 2)])
    assert fingerprint(tensor.to_sparse()) != fingerprint((tensor * 2).to_sparse())


class Base(orm.DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]
    invoices: orm.Mapped[list["Invoice"]] = orm.relationship(back_populates="customer")


class Invoice(Base):
    __tablename__ = "invoices"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    customer_id = orm.mapped_column(sa.ForeignKey("customers.id"))
    customer: orm.Mapped[Customer] = orm.relationship(back_populates="invoices")


class Coupon(orm.MappedAsDataclass, Base):
    __tablename__ = "coupons"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    percent: orm.Mapped[int | None] = orm.mapped_column(default=5)


def test_an_orm_object_is_known_by_its_attributes():
    read = Customer(id=1, name="a")
    assert read.invoices == []
    assert fingerprint(read) == fingerprint(Customer(id=1, name="a"))
    assert fingerprint(Coupon(1)) == fingerprint(Coupon(1, 5))
    assert_distinct_and_equal_to_their_copies(
        [
            *(read, Customer(id=1, name="b"), Coupon(1), Coupon(1, None)),
            *(Customer(id=1, name="a", invoices=[Invoice(id=number)]) for number in (1, 2)),
        ]
    )


def test_loaded_and_expired_orm_objects_and_rows_are_told_apart():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all(expired := [Customer(id=1, name="a"), Customer(id=2, name="a")])
        session.commit()
    with orm.Session(engine) as session:
        loaded = session.scalars(sa.select(Customer)).all()
        rows = session.execute(sa.select(Customer.id, Customer.name)).all()
    engine.dispose()
    assert_distinct_and_equal_to_their_copies([*expired, *loaded, *rows])
    assert fingerprint(loaded[0]) == fingerprint(Customer(id=1, name="a"))
