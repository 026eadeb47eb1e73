"""What a call's recorded fingerprint says of the arguments that it has after an edit."""

import sys
import types

import pytest

from actorflow._format.arguments import difference, fingerprint_arguments

HEADS = {
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass Ship:",
    "slots": "import dataclasses\n@dataclasses.dataclass(slots=True, frozen=True)\nclass Ship:",
    "pydantic": "import pydantic\nclass Ship(pydantic.BaseModel):",
    "attrs": "import attrs\n@attrs.define\nclass Ship:",
    "tuple": "import typing\nclass Ship(typing.NamedTuple):",
}


def in_a_cycle(value):
    holder = [value]
    holder.append(holder)
    return holder


HOLDERS = {"alone": lambda make: make(), "many": lambda make: [make() for _ in range(30)]}
HOLDERS["cycle"] = lambda make: in_a_cycle(make())


@pytest.fixture
def define(monkeypatch):
    def define(source, name="shop"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source, vars(module))
        return module

    return define


@pytest.fixture(params=[(head, holder) for head in HEADS for holder in HOLDERS], ids=" ".join)
def shipment(request, define):
    """Defines `Ship` with these fields, and gives arguments that hold one or more."""
    head, holder = request.param

    def shipment(fields, **given):
        cls = define(f"{HEADS[head]} {fields}").Ship
        return (HOLDERS[holder](lambda: cls(order="17", **given)),), {}

    return shipment


def test_adding_a_field_with_a_default_or_reordering_fields_changes_nothing(shipment):
    recorded = fingerprint_arguments(*shipment("order: str; size: int", size=1))
    for fields in ("size: int; order: str", "order: str; size: int; express: bool = False; note: str = 'none at all'"):
        edited = shipment(fields, size=1)
        assert fingerprint_arguments(*edited)[:16] == recorded[:16]
        assert difference(recorded, *edited) is None
    edited = shipment("order: str; size: int; express: bool = False", size=1, express=True)
    assert difference(recorded, *edited, names=["ship"]) == "the argument `ship` differs"


def test_a_changed_default_is_a_changed_argument_only_where_it_is_used(shipment):
    slow, fast = "order: str; express: bool = False", "order: str; express: bool = True"
    recorded = fingerprint_arguments(*shipment(slow))
    assert difference(recorded, *shipment(fast)) == "the default of Ship.express has changed"
    assert difference(recorded, *shipment(fast, express=False)) is None
    assert difference(recorded, *shipment("order: str; express: bool", express=False)) is None
    assert difference(fingerprint_arguments(*shipment(slow, express=True)), *shipment(fast)) is None
    required = fingerprint_arguments(*shipment("order: str; express: bool", express=True))
    assert difference(required, *shipment(fast)) is None
    assert difference(required, *shipment(slow)) == "argument 1 differs"


def test_a_changed_default_within_a_default_is_noticed(define):
    source = """
import pydantic
class Limits(pydantic.BaseModel): most: int = {}
class Job(pydantic.BaseModel): limits: Limits = Limits()
"""
    recorded = fingerprint_arguments((define(source.format(1)).Job(),), {})
    assert difference(recorded, (define(source.format(2)).Job(),), {}) == "the default of Limits.most has changed"


def test_an_enum_member_goes_by_its_name(define):
    source = "import enum\nStatus = enum.IntEnum('Status', {!r}, module=__name__)"
    recorded = fingerprint_arguments((define(source.format("APPROVED REJECTED")).Status.REJECTED,), {})
    status = define(source.format("REJECTED APPROVED")).Status
    assert difference(recorded, (status.REJECTED,), {}) is None
    assert difference(recorded, (status.APPROVED,), {}) == "argument 1 differs"


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("base", ["Enum", "Flag"])
def test_a_renamed_member_is_the_same_under_its_alias(define, base, holder):
    def arguments(members, *names):
        status = define(f"import enum\nclass Status(enum.{base}): {members}").Status
        return (holder(lambda: [status[name] for name in names]),), {}

    recorded = fingerprint_arguments(*arguments("OK = 1; REJECTED = 2", "OK", "REJECTED"))
    renamed = "APPROVED = OK = 1; DECLINED = NO = REJECTED = 2"
    assert difference(recorded, *arguments(renamed, "APPROVED", "DECLINED")) is None
    assert difference(recorded, *arguments(renamed, "DECLINED", "APPROVED")) == "argument 1 differs"


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_private_attribute_is_compared_as_a_field_is(define, holder):
    def arguments(private="", **values):
        cls = define(f"{HEADS['pydantic']} order: str; {private}").Ship

        def make():
            ship = cls(order="17")
            for name, value in values.items():
                setattr(ship, name, value)
            return ship

        return (holder(make),), {}

    recorded = fingerprint_arguments(*arguments())
    added = "_tries: int = 0; _client: object; _log: list = pydantic.PrivateAttr(default_factory=list)"
    assert fingerprint_arguments(*arguments(added))[:16] == recorded[:16]
    assert difference(recorded, *arguments(added)) is None
    assert difference(recorded, *arguments(added, _tries=1)) == "argument 1 differs"
    assert difference(recorded, *arguments(added, _client=None)) == "argument 1 differs"
    recorded = fingerprint_arguments(*arguments("_tries: int = 0"))
    assert difference(recorded, *arguments("_tries: int = 1")) == "the default of Ship._tries has changed"


def test_the_fields_that_a_class_has_lost_and_gained_are_named(shipment):
    recorded = fingerprint_arguments(*shipment("order: str; tax: int", tax=20))
    renamed = difference(recorded, *shipment("order: str; vat: int = 0", vat=20))
    assert renamed == "argument 1 differs; Ship has lost the field tax and gained the field vat"
    grown = difference(recorded, *shipment("order: str; tax: int; fee: int; note: str = ''", tax=20, fee=1))
    assert grown == "argument 1 differs; Ship has gained the field fee"


@pytest.mark.parametrize(
    "source", ["def pay(): pass\nit = pay", "class pay: pass\nit = pay", "class pay: pass\nit = pay()"]
)
def test_what_has_moved_is_the_same_and_a_namesake_is_not(define, source):
    card, bank = define(source, "card"), define(source, "bank")
    recorded = fingerprint_arguments((card.it,), {})
    assert fingerprint_arguments((bank.it,), {})[:16] == recorded[:16]
    assert difference(recorded, (bank.it,), {}) == "pay was that of card, and is now that of bank"
    both = fingerprint_arguments(([card.it, bank.it],), {})
    assert difference(both, ([card.it, bank.it],), {}) is None
    assert difference(both, ([bank.it, card.it],), {}) == "argument 1 differs"
    card.pay = bank.pay
    assert difference(recorded, (bank.it,), {}) is None
    del card.pay
    assert difference(recorded, (bank.it,), {}) is None


def test_a_file_is_the_same_as_a_script_and_as_a_module(project):
    script = project.write(
        "shop.py",
        """
        import dataclasses, sys
        from actorflow._format.arguments import difference, fingerprint_arguments

        @dataclasses.dataclass
        class Ship:
            order: str

        ARGUMENTS = (Ship("17"), Ship, lambda: 1), {}
        if __name__ == "__main__":
            import shop
            ours, theirs = fingerprint_arguments(*ARGUMENTS), fingerprint_arguments(*shop.ARGUMENTS)
            print(ours[:16] == theirs[:16], difference(ours, *shop.ARGUMENTS), difference(theirs, *ARGUMENTS))
        """,
    )
    assert project.python(script).stdout.split() == ["True", "None", "None"]


def test_an_edited_lambda_is_a_changed_argument(define):
    recorded = fingerprint_arguments((define("it = lambda a, b: a - b").it,), {})
    assert difference(recorded, (define("\n\nit = lambda a, b: a - b").it,), {}) is None
    assert difference(recorded, (define("it = lambda a, b: b - a").it,), {}) == "the code of <lambda> has changed"


def test_the_argument_that_differs_is_named():
    recorded, names = fingerprint_arguments((1, "a"), {"to": [1], "by": 2}), ["amount"]
    assert len(recorded) == 25
    assert difference(recorded, (1, "a"), {"by": 2, "to": [1]}, names) is None
    assert difference(recorded, (1.0, "a"), {"to": [1], "by": 2}, names) == "the argument `amount` differs"
    assert difference(recorded, (1, "b"), {"to": [1], "by": 2}, names) == "argument 2 differs"
    assert difference(recorded, (1, "a"), {"to": [2], "by": 2}, names) == "the argument `to` differs"
    assert difference(recorded, (1, "a"), {"too": [1], "by": 2}, names) == "the argument `too` differs"
    assert difference(recorded, (1, "a"), {}, names) == "the number of arguments differs"
    assert difference(fingerprint_arguments((0,) * 100, {}), (0,) * 99 + (1,), {}) == "the arguments differ"
