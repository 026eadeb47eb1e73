"""Values of the kinds that people pass around, for the rows that go beyond one small dict."""

import dataclasses
import datetime
import decimal
import os


@dataclasses.dataclass
class Line:
    sku: str
    count: int
    price: decimal.Decimal


@dataclasses.dataclass
class Order:
    id: int
    placed: datetime.datetime
    lines: list[Line]


def order():
    lines = [Line(f"sku-{index}", index, decimal.Decimal(index) / 4) for index in range(10)]
    return Order(17, datetime.datetime(2027, 1, 2, tzinfo=datetime.UTC), lines)


def model():
    from sample_models import Invoice

    return Invoice.model_validate(dataclasses.asdict(order()))


def records():
    return [{"id": index, "name": f"user {index}", "tags": ["a", "b"], "score": index / 7} for index in range(10_000)]


# Each with how many calls make a round.
SAMPLES = {
    "1kB": (lambda: os.urandom(1000), 300),
    "1MB": (lambda: os.urandom(10**6), 20),
    "100MB": (lambda: os.urandom(10**8), 1),
    "dataclass": (order, 300),
    "pydantic": (model, 300),
    "records": (records, 5),
}


def sample(name):
    make, count = SAMPLES[name]
    return make(), count
