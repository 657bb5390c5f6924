from tests.peers.verl_setup import _offline_datasets  # noqa: F401
