"""The arguments that release 0.1.0 hashed are still known, with the same classes or with added fields."""

import base64
import json
import lzma
import sys
import types

import numpy
import pandas
import pytest
from upgrade_support import HERE

from actorflow import workflow
from actorflow._format.fingerprint_v1 import fingerprint
from actorflow._model.objects import pack, unpack
from actorflow.exceptions import WorkflowConflictError
from actorflow.workflow._replay.comparing import Asked, arguments_fingerprint, change_of_arguments
from actorflow.workflow._requests import Request, _AsGiven, require_same
from actorflow.workflow._stored import decode, encode

# It was written for the release that made the store.
SOURCE = (HERE / "shop/arguments.py").read_text().replace("_core.objects", "_model.objects")
OLD = json.loads(lzma.decompress((HERE / "stores/arguments.json.xz").read_bytes()))
# These take no weak reference, so nothing notes that a loaded one has gained a field.
NO_SAME_KEY = ("Slotted", "Frozen", "Pair")


@pytest.fixture(params=["the same", "added fields"])
def shop(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "arguments", module := types.ModuleType("arguments"))
    module.is_edited = request.param == "added fields"
    exec(SOURCE.replace("# added: ", "") if module.is_edited else SOURCE, vars(module))
    return module


def change(recorded, value):
    pack(value, "an argument")
    return change_of_arguments(bytes.fromhex(recorded), Asked("use", (value,), {}), None)


def test_a_loaded_value_is_the_same_argument_and_gives_the_same_step_key(shop):
    for name, old in OLD.items():
        value = decode(base64.b64decode(old["stored"]))
        assert change(old["loaded"], value) is None, name
        if not (shop.is_edited and name in NO_SAME_KEY):
            assert arguments_fingerprint("use", (value,), {}, None).hex() == old["loaded"], name


def test_a_value_that_the_body_makes_is_the_same_argument_only_if_it_is_equal(shop):
    equal, other = shop.samples(), shop.samples(net=2)
    for name, old in OLD.items():
        assert change(old["made"], equal[name]) is None, name
        assert change(old["made"], other[name]), name


@pytest.mark.parametrize("shop", ["added fields"], indirect=True)
@pytest.mark.parametrize("name", ["Plain", "Slotted", "Frozen", "Attrs", "Pair", "Model"])
def test_an_added_field_that_holds_another_value_is_another_argument(shop, name):
    assert change(OLD[name]["made"], getattr(shop, name)(net=1, note="urgent"))
    if name != "Pair":
        object.__setattr__(loaded := decode(base64.b64decode(OLD[name]["stored"])), "note", "urgent")
        assert change(OLD[name]["loaded"], loaded)


@pytest.mark.parametrize("shop", ["added fields"], indirect=True)
def test_a_child_is_the_same_only_under_the_same_id(shop):
    def change_of_child(old_id, new_id, **told):
        def of(child_id, value):
            return fingerprint((child_id, fingerprint(("child", value))))

        old, new = shop.Plain(1), shop.Plain(1)
        del old.note, old.tags
        asked = Asked("child.start", (new,), {}, fingerprint=of(new_id, new), is_child=True, **told)
        return change_of_arguments(of(old_id, old), asked, None)

    assert change_of_child(None, None) is None
    assert change_of_child("a", "a", child_id="a") is None
    assert change_of_child("a", "b", child_id="b")
    assert change_of_child(None, "b")


@workflow.define(name="job")
async def job(table):
    pass


def table(first):
    return numpy.arange(first, first + 12.0).reshape(3, 4)


@pytest.mark.parametrize("travels", [False, True], ids=["here", "from a worker"])
@pytest.mark.parametrize(
    "make",
    [
        lambda first: table(first)[:, ::2],
        lambda first: [table(first)[:, ::2], table(first)[::2], table(first).T],
        lambda first: pandas.DataFrame(table(first)).assign(name="a").iloc[::2],
    ],
    ids=["array", "arrays", "frame"],
)
def test_an_id_is_started_again_with_equal_arguments(make, travels):
    def start_again(value):
        arguments = (value,), {}
        source = types.SimpleNamespace(definitions=[job], is_graph=False)
        given = unpack(pack(_AsGiven(arguments), "it")) if travels else _AsGiven(arguments)
        request = Request("job", source, b"", arguments_fingerprint("job", *arguments, 2), {}, given)
        run = {"id": "a", "name": "job", "route": job._home}
        require_same(
            request,
            types.SimpleNamespace(**run, fingerprint=request.fingerprint, input=encode(arguments, "it")),
            types.SimpleNamespace(**run, fingerprint=fingerprint(("job", make(0))), definition=None),
        )

    start_again(make(0))
    with pytest.raises(WorkflowConflictError):
        start_again(make(1))
