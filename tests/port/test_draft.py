"""`draft_rules`, held against ports whose right rules are written out."""

import pytest
from helpers.ports import PORTS

import jaxmeta as jm


@pytest.mark.parametrize("name", PORTS)
def test_a_draft_loads_every_tensor_as_the_right_rules_do(name):
    port = PORTS[name]()
    draft = jm.draft_rules(port.model, port.stored)
    assert port.wrong_with(draft) == []
    assert eval(str(draft), {"jm": jm}) == draft
