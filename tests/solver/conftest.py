import pytest

from xraydet.solver import OPTIMIZERS, SCHEDULERS


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    """Discard the components that a test registers."""
    for registry in (OPTIMIZERS, SCHEDULERS):
        monkeypatch.setattr(registry, "_factories", dict(registry._factories))
        monkeypatch.setattr(registry, "metadata", dict(registry.metadata))
