"""What several tests share. Import it as `from helpers.models import train_state`."""

import pytest

# A failed assertion in a helper then shows its values, as one in a test does.
pytest.register_assert_rewrite("helpers.planned_step", "helpers.ports", "helpers.programs")
