"""Apart from the other samples, so that only the rows that use pydantic import it."""

import datetime
import decimal

import pydantic


class Item(pydantic.BaseModel):
    sku: str
    count: int
    price: decimal.Decimal


class Invoice(pydantic.BaseModel):
    id: int
    placed: datetime.datetime
    lines: list[Item]
