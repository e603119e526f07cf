"""A check that is skipped while its dicts are unwritten has to see every way of writing to them."""

from collections import OrderedDict

import pytest

from aotpress.core.dicts import DictCheck


class Plain:
    def __init__(self):
        self.value = 0


def store(owner, value):
    owner.value = value


def store_global(_, value):
    global VALUE
    VALUE = value


def refill(mapping, value):
    mapping.clear()
    mapping.update({"value": value})


WRITES = {
    "attribute": (Plain, vars, store),
    "attribute of a class": (lambda: type("Made", (), {"value": 0}), vars, store),
    "global": (lambda: None, lambda _: globals(), store_global),
    "cleared and filled": (lambda: {"value": 0}, lambda mapping: mapping, refill),
    "ordered": (lambda: OrderedDict(value=0), lambda mapping: mapping, refill),
    "empty at first": (dict, lambda mapping: mapping, lambda mapping, value: mapping.update({value: 1})),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen_also_when_python_has_specialised_it(name):
    make, mapping_of, write = WRITES[name]
    mapping = mapping_of(owner := make())
    contents = {}
    check = DictCheck([mapping], lambda: dict(mapping) == contents)
    for value in range(1000, 1300):
        contents = dict(mapping)
        assert check()
        write(owner, value)
        assert not check(), value
