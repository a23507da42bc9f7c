import pytest

from tests.test_released import RELEASED, require_same_interface


@pytest.mark.parametrize("name", [name for name in RELEASED["names"] if name.startswith("sparkfeat.tf.")])
def test_a_public_name_keeps_its_signature(name):
    require_same_interface(name)
